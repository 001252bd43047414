"""tarpit around real programs, as an ordinary user, with and without `pidfd_getfd`."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from interception import AS_ROOT, AS_USER, NOBODY, PYTHON, Launcher, as_user
from recording_servers import CATALINA_HOME, JVM, javac
from support import ROOT, accepts, curl, free_ports, run, wait_for

ALL = ("--intercept", "all")


def clients(tools):
    """Each prints the status of a GET of the URL that follows."""
    java = f"java {' '.join(JVM)} -cp {tools.folder} Get"
    return {
        "curl": "curl -s -o /dev/null -w '%{http_code}\\n'",
        "requests": f"{PYTHON} -c 'import requests, sys; print(requests.get(sys.argv[1]).status_code)'",
        "node": "node -e 'fetch(process.argv[1]).then(answer => console.log(answer.status + \"\"))'",
        "HttpClient": f"{java} HttpClient",
        "HttpURLConnection": f"{java} HttpURLConnection",
        "go": f"{tools.folder}/get",
    }


CLIENTS = ["curl", "requests", "node", "HttpClient", "HttpURLConnection", "go"]


def statuses(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return re.findall(r"^\d\d\d\b", done.stdout, re.MULTILINE)


def test_sockets_behave_as_they_do_alone(user, tools):
    alone = json.loads(run(PYTHON, tools.folder / "sockets.py", check=True).stdout)
    done = user.run("run", "--admin", 0, *ALL, "--", PYTHON, tools.folder / "sockets.py")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[0]) == alone
    assert len(alone) == 15
    assert len(re.findall(r"^python3 +localhost:\d+|^localhost:\d+ +localhost:\d+", done.stdout, re.MULTILINE)) > 10


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])
def test_an_unchanged_client_meets_the_rule(user, tools, nginx, ca, client, tls):
    url = nginx.https if tls else nginx.http
    trust = shutil.copy(ca.cert, user.folder)
    flags = [*ALL, "--rule", "respond: 503, every: 2", "--require-fired", *["--tls"] * tls]
    done = user.script(f"{clients(tools)[client]} {url}\n" * 2, *flags, env={"SSL_CERT_FILE": trust})
    assert statuses(done) == ["200", "503"]
    port = url.rpartition(":")[2]
    assert re.search(rf"localhost:{port} +http{'s' * tls} ", done.stdout), done.stdout
    assert client != "go" or f"200 127.0.0.1:{port}\n" in done.stdout


def test_tls_is_relayed_unopened_unless_asked(user, nginx, ca):
    trust = shutil.copy(ca.cert, user.folder)
    done = user.script(f"curl -sw '%{{http_code}}\\n' --cacert {trust} {nginx.https}", *ALL, "--rule", "respond: 503")
    assert statuses(done) == ["200"]
    assert "skipped: not for tls" in done.stdout


def test_opened_tls_still_verifies_the_server_and_leaves_no_key(user, nginx):
    script = f"curl -s {nginx.https} || echo curl $?; echo $TARPIT_CA; grep -rl PRIVATE $(dirname $TARPIT_CA) . || :"
    done = user.script(script, *ALL, "--tls")
    status, authority, end, *_ = done.stdout.splitlines()
    assert (status, end) == ("curl 35", "")
    assert "UnknownIssuer" in done.stderr
    assert not Path(authority).parent.exists()


def test_one_database_hangs_and_the_other_does_not(user, postgres_port, redis_port):
    psql = f"timeout 1 psql -h localhost -p {postgres_port} -U test -Atc 'select 7' postgres || echo psql $?"
    ping = f"redis-cli -p {redis_port} ping"
    done = user.script(f"{psql}; tarpit inject localhost:{postgres_port} 'hang: request'; {psql}; {ping}", *ALL)
    assert re.match(r"7\nArmed.*\npsql 124\nPONG\n", done.stdout), done.stdout
    assert re.search(rf"psql +localhost:{postgres_port} +postgres ", done.stdout), done.stdout
    assert re.search(rf"redis-cli +localhost:{redis_port} +redis ", done.stdout), done.stdout


def test_grpc_is_recognised_although_its_server_speaks_first(user, grpc_service):
    (user.folder / "call.py").write_text(f"""
import grpc
call = grpc.insecure_channel("{grpc_service.upstream.removeprefix("h2c://")}").unary_unary("/test.Echo/Unary")
print(call(b"hello").decode(), call.future(b"").code().name)
""")
    rule = "respond: { grpc_status: UNAVAILABLE }, every: 2"
    done = user.script(f"{PYTHON} call.py", *ALL, "--rule", rule)
    assert done.stdout.startswith("hello UNAVAILABLE\n"), done.stdout + done.stderr


@pytest.mark.parametrize(("outage", "status"), [("refuse", 7), ("blackhole", 28)])
def test_an_outage_hits_one_destination_at_the_connect(user, nginx, redis_port, outage, status):
    get = f"curl -s -o /dev/null --connect-timeout 0.5 -w '%{{http_code}} %{{num_connects}}\\n' {nginx.http}"
    arm = f"tarpit inject localhost:{nginx.ports[0]} 'outage: {outage}' >/dev/null"
    script = f"{arm}; {get} || echo $?; redis-cli -p {redis_port} ping; tarpit clear >/dev/null; {get}"
    assert user.script(script, *ALL).stdout.startswith(f"000 0\n{status}\nPONG\n200 1\n")


def test_a_connect_gets_through_when_a_timed_blackhole_ends(user, nginx):
    get = f"curl -s -o /dev/null -w '%{{http_code}} %{{time_connect}}\\n' {nginx.http}"
    done = user.script(get, *ALL, "--rule", "outage: blackhole, for: 1500ms")
    assert statuses(done) == ["200"]
    assert float(done.stdout.split()[1]) > 0.9


NGINX = """
daemon on; pid nginx.pid; error_log stderr; worker_processes 2; events {{}}
http {{
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    server {{ listen 127.0.0.1:{front}; location / {{ proxy_pass http://127.0.0.1:{shop}; }} }}
}}
"""
SERVER_XML = """<Server port="{shutdown}" shutdown="stop"><Service name="s">
<Connector port="{unused}" address="127.0.0.1"/><Connector port="{shop}" address="127.0.0.1"/>
<Engine name="e" defaultHost="h"><Host name="h" appBase="webapps"/></Engine></Service></Server>"""
WEB_XML = """<web-app><servlet><servlet-name>r</servlet-name><servlet-class>Relay</servlet-class></servlet>
<servlet-mapping><servlet-name>r</servlet-name><url-pattern>/*</url-pattern></servlet-mapping></web-app>"""


def test_a_system_of_nginx_tomcat_and_gunicorn_shows_who_calls_whom(user, tools):
    ports = dict(zip(["front", "shop", "stock", "prices", "shutdown", "unused"], free_ports(6), strict=True))
    folder, application = user.folder, user.folder / "webapps/ROOT/WEB-INF"
    for path in (application, folder / "conf"):
        path.mkdir(parents=True)
    (folder / "nginx.conf").write_text(NGINX.format(**ports))
    (folder / "conf/server.xml").write_text(SERVER_XML.format(**ports))
    (application / "web.xml").write_text(WEB_XML)
    javac(tools.folder / "Relay.java", application / "classes", "-cp", CATALINA_HOME / "lib/servlet-api.jar")
    gunicorn = f"gunicorn --workers 2 --pythonpath {tools.folder} relay_wsgi:application --bind"
    script = f"""
        /usr/sbin/nginx -e stderr -p . -c nginx.conf
        {gunicorn} 127.0.0.1:{ports["stock"]} & {gunicorn} 127.0.0.1:{ports["prices"]} &
        CATALINA_BASE=$PWD CATALINA_OPTS='{" ".join(JVM)}' {CATALINA_HOME}/bin/catalina.sh run
    """
    tarpit = user.start(*ALL, "--", "sh", "-c", script)
    tarpit.wait_log("Server startup in")
    front, shop, stock, prices = (f"localhost:{ports[name]}" for name in ("front", "shop", "stock", "prices"))
    by_stock, directly = f"http://{front}/?http://{stock}/?http://{prices}/", f"http://{front}/?http://{prices}/"
    wait_for(lambda: curl(by_stock).status == curl(directly).status == 200, "the system")
    expected = {(front, shop, "http"), (shop, stock, "http"), (stock, prices, "http"), (shop, prices, "http")}
    wait_for(lambda: user.calls() == expected, lambda: user.calls())

    user.steer("inject", prices, f"respond: 418, match: {{ caller: '{stock}' }}")
    assert (curl(by_stock).status, curl(directly).status) == (418, 200)
    user.steer("clear")
    # nginx reuses the address that it passed to `connect`, which may have been rewritten.
    user.steer("inject", shop, "outage: blackhole")
    assert curl(directly, max_time=0.5).exit == 28
    user.steer("clear")
    assert [curl(directly).status for _ in range(4)] == [200] * 4
    tarpit.stop()
    assert not any(map(accepts, ports.values()))


def test_the_terminal_ctrl_c_and_the_exit_status_are_the_commands(user, tools, nginx):
    ours, theirs = pty.openpty()
    script = "trap 'echo interrupted' INT; read line; (echo got $line; exec sleep 20); "
    script += f"curl -sf {nginx.http}; exit $(($? + 20))"
    flags = ["--admin", 0, *ALL, "--rule", "respond: 503"]
    words = ["setsid", "--ctty", *user.prefix, tools.tarpit, "run", *flags, "--", "sh", "-c", script]
    with subprocess.Popen(list(map(str, words)), stdin=theirs, stdout=theirs, stderr=theirs, cwd=user.folder) as child:
        seen = b""
        for keys, answer in ((b"typed\n", b"got typed"), (b"\x03", b"interrupted")):
            os.write(ours, keys)
            while answer not in seen:
                seen += os.read(ours, 4096)
        assert child.wait(20) == 42


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_no_daemon_survives_a_kill(user, tools, kill):
    (port,) = free_ports(1)
    script = f"setsid {PYTHON} -m http.server --bind 127.0.0.1 {port} & wait"
    words = [*user.prefix, tools.tarpit, "run", "--admin", 0, *ALL, "--", "sh", "-c", script]
    with subprocess.Popen(list(map(str, words)), cwd=user.folder, start_new_session=True) as child:
        wait_for(lambda: accepts(port), "the daemon")
        kill(child.pid, signal.SIGKILL)
    wait_for(lambda: not accepts(port), "the daemon's end")


@pytest.mark.parametrize(
    ("syscall", "cause"),
    [("seccomp", "container's profile"), ("seccomp=EINVAL", "Linux 5.19"), ("process_vm_readv", "ptrace_scope")],
)
def test_a_system_that_cannot_intercept_says_why_and_starts_nothing(tools, open_folder, cleanup, syscall, cause):
    done = Launcher(tools, open_folder, cleanup, [*AS_USER, *tools.denying(syscall)]).script("echo started", *ALL)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr and "--gateway" in done.stderr


def test_a_set_uid_program_is_refused(user):
    done = user.run("run", "--admin", 0, *ALL, "--", "su", "--version")
    assert done.returncode == 2
    assert "set-uid" in done.stderr


def test_a_process_that_cannot_be_read_is_reported(user, nginx):
    hide = "import ctypes, socket; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)"
    connect = f"{PYTHON} -c '{hide}; socket.create_connection((\"127.0.0.1\", {nginx.ports[0]}))'"
    done = user.script(f"curl -s {nginx.http}; {connect}", *ALL, "--rule", "delay: 1ms", "--require-fired")
    assert done.returncode == 1
    assert "FAILED: `python3` runs as another user or forbids debugging" in done.stdout


def test_root_keeps_its_privileges_and_catches_workers_of_another_user(tools, open_folder, cleanup, nginx):
    curl_as_nobody = " ".join(map(str, as_user(NOBODY))) + f" curl -sw '%{{http_code}}\\n' {nginx.http}"
    root = Launcher(tools, open_folder, cleanup, AS_ROOT)
    done = root.script(f"grep NoNewPrivs /proc/self/status; {curl_as_nobody}", *ALL, "--rule", "respond: 503")
    assert done.stdout.split()[:3] == ["NoNewPrivs:", "0", "503"]


def test_the_example_in_the_docs_retries_past_its_fault(user, tools, nginx):
    (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/interception.md").read_text(), re.DOTALL)
    script = script.replace("8080", str(nginx.ports[0]))
    done = run("sh", "-c", script, env={"PATH": f"{tools.folder}:{os.environ['PATH']}", "TARPIT_ADMIN": "0"})
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("hello from nginx")


def test_an_audit_needs_no_re_pointing(user, nginx):
    flags = ["--intercept", f":{nginx.ports[0]}", "--wait", "2s", "--json", "card.json", "--admin", 0]
    url = f"localhost:{nginx.ports[0]}"
    done = user.run("audit", *flags, "--", "curl", "-fs", "--connect-timeout", 0.5, "--max-time", 1, url)
    assert done.returncode == 0, done.stderr
    assert re.search(r"connect +[45]\d\d ms +1 ", done.stdout), done.stdout
    assert re.search(r"first.byte +(9\d\d ms|1\.0\d s)", done.stdout), done.stdout


def test_an_experiment_intercepts_its_processes(user, tools, nginx):
    (port,) = free_ports(1)
    (user.folder / "experiment.yaml").write_text(f"""
proxies:
  stock: {{ intercept: "localhost:{nginx.ports[0]}" }}
processes:
  shop:
    command: [gunicorn, --pythonpath, {tools.folder}, --bind, "127.0.0.1:{port}", "relay_wsgi:application"]
    ready: http://127.0.0.1:{port}/
load:
  browse: {{ to: "http://127.0.0.1:{port}/?{nginx.http}", rate: 10/s }}
phases:
  - {{ name: healthy, for: 1s }}
  - {{ name: down, for: 1s, rules: {{ stock: [{{ outage: refuse }}] }} }}
variants: {{ first: , second: }}
expect:
  - {{ load: browse, phase: healthy, success: ">= 70%" }}
  - {{ load: browse, phase: down, success: "<= 20%" }}
  - {{ proxy: stock, phase: healthy, requests: ">= 3" }}
""")
    done = user.run("experiment", "experiment.yaml", "--admin", 0)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_spool_answers_for_a_closed_port_and_delivers_later(user):
    (port,) = free_ports(1)
    script = f"""
        curl -s -o /dev/null -w '%{{http_code}}\\n' -d order localhost:{port}
        {PYTHON} -c 'import socket; print(socket.create_server(("127.0.0.1", {port})).accept()[0].recv(4).decode())'
    """
    done = user.script(script, "--intercept", f"localhost:{port}", "--guard", "spool: stored", "--drain", "0s")
    assert done.stdout.startswith("202\nPOST\n"), done.stdout + done.stderr


def test_many_destinations_fit_in_few_descriptors(tools, open_folder, cleanup):
    (open_folder / "many.py").write_text("""
import socket
for _ in range(200):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        client.sendall(b"x")
        assert server.accept()[0].recv(1) == b"x"
""")
    limited = Launcher(tools, open_folder, cleanup, ["prlimit", "--nofile=128"])
    done = limited.script(f"{PYTHON} many.py", *ALL, "--log-level", "warn")
    assert (done.returncode, done.stderr) == (0, "")

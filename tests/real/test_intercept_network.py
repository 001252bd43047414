"""Interception between two hosts, which are network namespaces: names, other machines, and netfilter's redirect."""

import re
import shutil

import pytest
import yaml

from interception import NOBODY, PYTHON, Host, Launcher, as_user
from support import ROOT

STATUS = "curl -s -o /dev/null -m 2 -w '%{http_code}\\n'"
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    ssl_certificate {0.cert}; ssl_certificate_key {0.key};
    server {{ listen 80; listen [::]:80; listen 443 ssl; return 200 "$server_addr $request_uri\\n"; }}
}}
"""


@pytest.fixture
def pod(open_folder, cleanup, ca):
    """A host at 10.1.0.1. The other one has a name server, nginx and Redis, at 10.1.0.2 to 10.1.0.4 and fd01::2."""
    pod = Host(open_folder, cleanup, "pod", "10.1.0.4 listed.test\n", "10.1.0.2")
    world = Host(open_folder, cleanup, "world")
    pod.link(world, ["10.1.0.1/24", "fd01::1/64"], ["10.1.0.2/24", "10.1.0.3/24", "10.1.0.4/24", "fd01::2/64"])
    (open_folder / "nginx.conf").write_text(NGINX.format(ca.issue("pay", "DNS:api.pay.test,DNS:shop.test")))
    shutil.copy(ca.cert, open_folder / "ca.pem")
    names = ["cache.test,10.1.0.2", "api.pay.test,10.1.0.3", "shop.test,10.1.0.3", "six.test,fd01::2"]
    dnsmasq = ["dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/test/"]
    world.spawn("dns", *dnsmasq, *(f"--host-record={name}" for name in names)).wait_log("started")
    world.spawn("redis", "redis-server", "--protected-mode", "no", "--save", "").wait_log("Ready to accept")
    nginx = world.spawn("nginx", "nginx", "-p", open_folder, "-c", open_folder / "nginx.conf")
    nginx.wait_until(lambda: pod.run("curl", "-s", "10.1.0.2").returncode == 0, "nginx")
    pod.world = world
    return pod


@pytest.fixture
def pod_user(pod, tools, open_folder, cleanup, profile):
    return Launcher(tools, open_folder, cleanup, [*pod.prefix, *as_user(NOBODY), *profile])


def destinations(done):
    assert done.returncode == 0, done.stdout + done.stderr
    found = set(re.findall(r"^\S+ +(\S+:\d+) +([a-z-]\S*) +\d+$", done.stdout, re.MULTILINE))
    assert ("10.1.0.2:53", "dns") in found
    return found - {("10.1.0.2:53", "dns")}


def test_names_come_from_dns_the_hosts_file_and_the_sni(pod_user, tools):
    script = f"""
        redis-cli -h cache.test ping
        {tools.folder}/get http://six.test/
        redis-cli -h listed.test ping
        curl -sk --resolve pinned.test:443:10.1.0.3 https://pinned.test/
    """
    done = pod_user.script(script, "--intercept", "all")
    assert done.stdout.startswith("PONG\n200 [fd01::2]:80\nPONG\n10.1.0.3 /\n"), done.stdout + done.stderr
    redis = {("cache.test:6379", "redis"), ("listed.test:6379", "redis")}
    assert destinations(done) == redis | {("six.test:80", "http"), ("pinned.test:443", "tls")}


def test_resolvers_that_check_the_sender_and_route_probes_still_work(pod_user):
    c_ares = 'node -e \'require("dns").resolve4("cache.test", (error, found) => console.log(error || found[0]))\''
    probe = 'import socket; s = socket.socket(type=2); s.connect(("10.1.0.2", 53)); print(s.getsockname()[0])'
    done = pod_user.script(f"{c_ares}; {PYTHON} -c '{probe}'; redis-cli -h 10.1.0.2 ping", "--intercept", "all")
    assert done.stdout.startswith("10.1.0.2\n10.1.0.1\nPONG\n"), done.stdout + done.stderr
    assert destinations(done) == {("cache.test:6379", "redis")}


def test_a_wildcard_takes_one_of_two_names_at_one_address(pod_user):
    rules = "proxies: { payments: { intercept: '*.pay.test:443', tls: auto, rules: [{ respond: 503 }] } }"
    (pod_user.folder / "rules.yaml").write_text(rules)
    script = "".join(f"{STATUS} https://{name}.test/\n" for name in ("api.pay", "shop", "api.pay", "shop"))
    done = pod_user.script(script, "rules.yaml", "--require-fired", env={"SSL_CERT_FILE": "ca.pem"})
    assert done.stdout.startswith("503\n200\n503\n200\n"), done.stdout + done.stderr
    assert done.returncode == 0


def test_a_pattern_spares_another_name_that_the_program_looked_up(pod_user):
    script = "redis-cli -h shop.test ping; redis-cli -h api.pay.test ping || echo reset"
    done = pod_user.script(script, "--intercept", "api.pay.test", "--rule", "reset: request")
    assert done.stdout.startswith("PONG\nreset\n"), done.stdout + done.stderr


def test_inject_by_address_names_the_proxy_that_has_the_traffic(pod_user):
    done = pod_user.script("curl -s shop.test; tarpit inject 10.1.0.3:80 'respond: 503'", "--intercept", "all")
    assert "the proxy for 10.1.0.3:80 is named `shop.test:80`" in done.stderr


@pytest.mark.parametrize("proxy", ["intercept: ':53'", "listen: 0, upstream: 'dns://10.1.0.2'"])
def test_a_programs_look_ups_meet_the_rules_for_dns(pod_user, tools, proxy):
    rules = "[{ match: { host: shop.test }, respond: NXDOMAIN }, { match: { host: six.test }, hang: request }]"
    (pod_user.folder / "rules.yaml").write_text(f"proxies: {{ dns: {{ {proxy}, rules: {rules} }} }}")
    script = f"""
        curl -s shop.test || echo $?
        timeout 1 {tools.folder}/get http://six.test/ || echo $?
        curl -s api.pay.test
    """
    done = pod_user.script(script, "rules.yaml", "--intercept", ":80")
    assert done.stdout.startswith("6\n124\n10.1.0.3 /\n"), done.stdout + done.stderr


def test_a_neighbour_that_refuses_and_a_missing_route_fail_the_connect(pod_user):
    script = "".join(f"curl -s {url} || echo $?\n" for url in ("10.1.0.2:81", "10.9.9.9", "'[fd09::1]'"))
    assert pod_user.script(script, "--intercept", "all").stdout.startswith("7\n7\n7\n")


def test_a_gateway_beyond_loopback_takes_only_its_callers_and_hides_loopback(pod, tools, open_folder, cleanup):
    tarpit = Launcher(tools, open_folder, cleanup, [*pod.prefix, *as_user(NOBODY)])
    assert "--gateway-allow" in tarpit.run("run", "--gateway", "0.0.0.0:8888").stderr
    for port in (8001, 8002):
        pod.spawn(port, PYTHON, "-u", "-m", "http.server", "--bind", "127.0.0.1", port).wait_log("Serving")
    tarpit.start("--gateway", "0.0.0.0:8888", "--gateway-allow", "10.1.0.2", "--intercept", "all,localhost:8001")

    def status(source, url):
        return pod.world.run("sh", "-c", f"{STATUS} --interface {source} --proxy 10.1.0.1:8888 {url}").stdout.strip()

    assert status("10.1.0.3", "shop.test") == "000"
    assert [status("10.1.0.2", url) for url in ("shop.test", "localhost:8001")] == ["200", "200"]
    for url in ("localhost:8002", "0.0.0.0:8002", "'[::ffff:127.0.0.1]:8002'", "10.1.0.1:8888", tarpit.ports["admin"]):
        assert status("10.1.0.2", url) == "403", url
    assert tarpit.calls() == {("10.1.0.2", "shop.test:80", "http"), ("10.1.0.2", "localhost:8001", "http")}


def start_sidecar(pod, tools, cleanup, uid=None):
    """Applies the Kubernetes example's own rules, and starts tarpit with its own gateway flags."""
    config, deployment = yaml.safe_load_all((ROOT / "examples/kubernetes/all-outbound.yaml").read_text())
    sidecar = deployment["spec"]["template"]["spec"]["initContainers"][1]
    pod.run("nft", "-f", "-", input=config["data"]["redirect.nft"], check=True)
    prefix = [*pod.prefix, *as_user(uid or sidecar["securityContext"]["runAsUser"])]
    tarpit = Launcher(tools, pod.folder, cleanup, prefix)
    return tarpit, tarpit.start(*(flag for flag in sidecar["args"] if flag.startswith("--gateway")))


def test_the_kubernetes_example_takes_all_outbound_traffic(pod, tools, cleanup):
    tarpit, _ = start_sidecar(pod, tools, cleanup)
    calls = "curl -s shop.test/a; curl -s six.test/b; curl -s --cacert ca.pem https://api.pay.test/c"
    assert pod.shell(f"{calls}; redis-cli -h 10.1.0.2 ping") == "10.1.0.3 /a\nfd01::2 /b\n10.1.0.3 /c\nPONG\n"
    seen = {("shop.test:80", "http"), ("six.test:80", "http"), ("api.pay.test:443", "tls"), ("10.1.0.2:6379", "redis")}
    assert tarpit.calls() == {("localhost", *call) for call in seen}
    tarpit.steer("inject", "shop.test:80", "respond: 503")
    assert pod.shell(f"{STATUS} shop.test; {STATUS} six.test") == "503\n200\n"


def test_a_redirect_that_includes_tarpit_itself_does_not_loop(pod, tools, cleanup):
    tarpit, process = start_sidecar(pod, tools, cleanup, uid=NOBODY)
    assert pod.run("curl", "-s", "-m", 5, "shop.test").returncode in (52, 56)
    process.wait_log("leave tarpit's user out")
    assert sum(sum(proxy["intercept"]["callers"].values()) for proxy in tarpit.proxies().values()) < 10

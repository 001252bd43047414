"""`tarpit audit` on real clients, with known settings and with their defaults."""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pytest import approx

from support import ROOT, TARPIT, accepts, environment, free_ports, program, run

GUIDE = (ROOT / "docs/audit.md").read_text()
TIMERS = ["connect", "handshake", "write", "first_byte", "idle", "deadline"]
# What "none" means in the guide's table of defaults.
TABLE_WAIT = 330
DEFAULT_CLIENTS = ["curl", "requests", "fetch", "HttpClient", "psql"]

JAVA = """
import java.net.URI;
import java.net.http.*;
import java.time.Duration;

public class Call {
    public static void main(String[] args) throws Exception {
        var client = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1);
        var request = HttpRequest.newBuilder(URI.create(args[0]));
        if (args.length > 1) {
            client.connectTimeout(Duration.ofSeconds(3));
            request.timeout(Duration.ofSeconds(4));
        }
        int status = client.build().send(request.build(), HttpResponse.BodyHandlers.ofString()).statusCode();
        System.exit(status == 200 ? 0 : 1);
    }
}
"""
FETCH = """
const request = new Request(process.argv[1]);
const answer = await fetch(request, process.argv[2] ? { signal: AbortSignal.timeout(3000) } : {});
await answer.text();
process.exit(answer.ok ? 0 : 1);
"""
CARELESS = """
import socket, sys, time
host, port = sys.argv[1].split(":")
for pause in (0.3, 0.6, None):
    try:
        with socket.create_connection((host, port), timeout=0.3) as call:
            call.sendall(b"POST /trailer HTTP/1.1\\r\\nHost: a\\r\\nContent-Length: 0\\r\\n\\r\\n")
            if call.recv(100).startswith(b"HTTP/1.1 200"):
                sys.exit(0)
    except OSError:
        pass
    time.sleep(pause) if pause else sys.exit(1)
"""
SERVICE = """
import sys, time, requests
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
pool = requests.Session()
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        for attempt in range(int(sys.argv[3])):
            time.sleep(attempt and 1)
            try:
                status = pool.get(sys.argv[2], timeout=(2, 3) if sys.argv[3] == "1" else 0.3).status_code
                break
            except requests.RequestException:
                status = 502
        self.send_response(status)
        self.end_headers()
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def at_proxy(*words):
    """A command in whose words PROXY stands for the proxy's address."""
    quoted = ["'" + str(word).replace("'", "'\\''").replace("PROXY", "'$TARPIT_PROXY_DEFAULT'") + "'" for word in words]
    return ["sh", "-c", "exec " + " ".join(quoted).replace("TRUSTED", "'\"$TARPIT_CA\"'")]


def audit(folder, upstream, wait, command, *flags, listen=0):
    """The JSON, with the terminal's text under `text`."""
    folder.mkdir(exist_ok=True)
    own = ["--listen", listen, "--upstream", upstream, "--wait", f"{wait}s", "--json", folder / "card.json"]
    words = [TARPIT, "audit", *own, "--admin", "off", "--state-dir", folder, *flags, "--", *command]
    done = subprocess.run(
        [*map(str, words)], env=environment(), capture_output=True, text=True, timeout=11 * (wait + 9)
    )
    assert done.returncode == 0, done.stderr
    print(folder.name, done.stdout)
    return json.loads((folder / "card.json").read_text()) | {"text": done.stdout}


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    folder = tmp_path_factory.mktemp("java")
    (folder / "Call.java").write_text(JAVA)
    run("javac", folder / "Call.java", check=True)
    url = "http://PROXY/small"

    def requests(call):
        return at_proxy(sys.executable, "-c", f"import requests; requests.{call}.raise_for_status()")

    return {
        "curl": lambda *flags, url=url: at_proxy(program("curl"), "-qfs", *flags, url),
        "requests": lambda call=f"get('{url}')": requests(call),
        "fetch": lambda *timed: at_proxy(program("node"), "--input-type=module", "-e", FETCH, url, *timed),
        "HttpClient": lambda *timed: at_proxy(program("java"), "-Xint", "-cp", folder, "Call", url, *timed),
        "psql": lambda keys="": at_proxy(
            program("psql"), "-Xc", "select 1", f"postgresql://test@PROXY/postgres?sslmode=disable{keys}"
        ),
    }


def all_at_once(folder, cases):
    """They mostly wait. Their starts are spread, so that their start-ups do not compete."""
    with ThreadPoolExecutor(len(cases)) as threads:
        started = {}
        for name, case in cases.items():
            started[name] = threads.submit(audit, folder / name, *case)
            time.sleep(0.7)
    return started


@pytest.fixture(scope="module")
def known(tmp_path_factory, nginx, postgres_port, clients):
    curl, requests, psql = clients["curl"], clients["requests"], clients["psql"]
    database, relayed = f"tcp://127.0.0.1:{postgres_port}", f"tcp://127.0.0.1:{nginx.ports[3]}"
    limits = ["--connect-timeout", 2, "--max-time", 3]
    upload = "put('http://PROXY/uploads/audit', data=bytes(32 << 20), timeout=(2, 3))"
    cases = {
        "curl": (nginx.http, 4, curl(*limits, url="http://PROXY/")),
        "curl ending TLS": (nginx.http, 4, curl(*limits, "--cacert", "TRUSTED", url="https://PROXY/small"), "--tls"),
        "curl relaying TLS": (relayed, 4, curl(*limits, "-k", url="https://PROXY/small")),
        "curl as TCP": (f"tcp://127.0.0.1:{nginx.ports[0]}", 4, curl(*limits)),
        "requests": (nginx.http, 4, requests("get('http://PROXY/small', timeout=(2, 3))")),
        "requests uploading": (nginx.http, 4, requests(upload)),
        "fetch": (nginx.http, 4, clients["fetch"]("timed")),
        "HttpClient": (nginx.http, 5, clients["HttpClient"]("timed")),
        "psql": (database, 4, psql("&connect_timeout=3")),
        "psql with TLS": (database, 4, psql("&connect_timeout=3&sslmode=require")),
        "careless": (nginx.http, 4, at_proxy(sys.executable, "-c", CARELESS, "PROXY")),
    }
    return all_at_once(tmp_path_factory.mktemp("known"), cases)


def assert_timers(card, expected):
    """In the order of TIMERS: seconds, None for no timer, or `...` for a probe that does not apply."""
    for name, seconds in zip(TIMERS, expected, strict=True):
        assert (name in card["skipped"]) == (seconds is ...), (name, card["text"])
        value = None if seconds in (None, ...) else approx(seconds * 1000, rel=0.1)
        assert card[f"{name}_ms"] == value, (name, card["text"])


KNOWN = {
    "curl": [2, ..., ..., 3, 3, 3],
    "curl ending TLS": [2, 2, ..., 3, 3, 3],
    "curl relaying TLS": [2, 2, ..., 3, ..., ...],
    "curl as TCP": [2, ..., ..., 3, 3, 3],
    "requests": [2, ..., ..., 3, 3, None],
    # urllib3 sends under its connect timeout.
    "requests uploading": [2, ..., 2, 3, ..., ...],
    "fetch": [3, ..., ..., 3, 3, 3],
    # Its request timeout ends with the answer's head.
    "HttpClient": [3, ..., ..., 4, None, None],
    "psql": [3, 3, ..., None, None, None],
    "psql with TLS": [3, 3, ..., None, ..., ...],
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_timers_are_measured_within_a_tenth(known, name):
    assert_timers(known[name].result(), KNOWN[name])


def test_the_card_names_rules_that_tarpit_takes(known):
    card = known["requests"].result()
    assert re.search(r"^deadline +none within 4 s .* drip: ", card["text"], re.MULTILINE)
    assert (card["attempts"], card["backoff_ms"], card["repeats_post"]) == (1, [], None)
    assert card["accepts_truncated"] is False
    rules = [word for probe in card["probes"] if probe["rule"] for word in ("--rule", probe["rule"])]
    run(TARPIT, "run", "--admin", "off", "--listen", 0, "--upstream", 1, *rules, "--", "true", check=True)


def test_retries_a_repeated_post_and_a_truncated_body_are_seen(known):
    card = known["careless"].result()
    assert (card["attempts"], card["repeats_post"], card["accepts_truncated"]) == (3, True, True)
    assert card["backoff_ms"] == [approx(300, abs=150), approx(600, abs=150)]
    # For each attempt, not for all three.
    assert (card["connect_ms"], card["first_byte_ms"]) == (approx(300, abs=150), approx(300, abs=150))
    assert {"idle", "deadline"} <= set(card["skipped"])


def test_the_example_audits_a_service_with_a_pool_of_connections(tmp_path, nginx, spawn):
    port, proxy = free_ports(2)
    service = spawn(sys.executable, "-c", SERVICE, port, f"http://127.0.0.1:{proxy}/small", 1)
    service.wait_until(lambda: accepts(port), "the service to listen")
    (example,) = re.findall(r"```text\ntarpit audit --listen 8081 --upstream \S+ -- (.*)\n```", GUIDE)
    command = example.replace("localhost:3000", f"127.0.0.1:{port}").split()
    assert_timers(audit(tmp_path, nginx.http, 4, command, listen=proxy), [2, ..., ..., 3, 3, None])


def test_retries_that_outlast_the_command_stay_in_their_probe(tmp_path, nginx, spawn):
    port, proxy = free_ports(2)
    service = spawn(sys.executable, "-c", SERVICE, port, f"http://127.0.0.1:{proxy}/empty", 2)
    service.wait_until(lambda: accepts(port), "the service to listen")
    card = audit(tmp_path, nginx.http, 6, ["curl", "-qfs", "-m", "0.8", f"http://127.0.0.1:{port}/"], listen=proxy)
    attempts = {probe["name"]: probe["attempts"] for probe in card["probes"] if "skipped" not in probe}
    assert attempts == {"connect": 2, "first_byte": 2, "reset": 2, "unavailable": 1}, card["text"]


def test_a_post_that_is_repeated_only_after_a_timeout_is_repeated(tmp_path, nginx, clients):
    post = clients["curl"]("--retry", 1, "-m", 0.3, "-d", "x", url="http://PROXY/trailer")
    card = audit(tmp_path, nginx.http, 3, post)
    assert (card["repeats_post"], card["attempts"]) == (True, 2), card["text"]


def test_another_call_of_the_command_is_not_an_attempt(tmp_path, nginx):
    script = 'for path in empty small; do curl -qfs -m 0.3 "$TARPIT_PROXY_DEFAULT/$path"; done'
    card = audit(tmp_path, nginx.http, 2, ["sh", "-c", script])
    attempts = {probe["name"]: probe["attempts"] for probe in card["probes"]}
    assert [attempts[name] for name in ("first_byte", "reset", "unavailable")] == [1, 1, 1], card["text"]


def test_a_first_call_that_is_cached_later_does_not_hide_the_second(tmp_path, nginx):
    call = 'curl -qfs -m 0.5 "$TARPIT_PROXY_DEFAULT'
    script = f'if mkdir "{tmp_path}/token"; then {call}/small"; fi; {call}/empty"'
    card = audit(tmp_path, nginx.http, 2, ["sh", "-c", script])
    assert card["first_byte_ms"] == approx(500, abs=150), card["text"]


def test_attempts_that_outlast_the_wait_are_a_lower_bound(tmp_path, nginx, clients):
    card = audit(tmp_path, nginx.http, 2, clients["curl"]("--retry", 5, "-m", 0.3, url="http://PROXY/empty"))
    assert re.search(r"^unavailable +retried +at least 2 ", card["text"], re.MULTILINE) and card["notes"]


def seconds_held(upstream, rule, command):
    """How long a command lasts under a rule. `None` if it outlasts the table's wait."""
    words = [TARPIT, "run", "--admin", "off", "--listen", 0, "--upstream", upstream, "--rule", rule, "--", *command]
    start = time.monotonic()
    try:
        subprocess.run([*map(str, words)], env=environment(), capture_output=True, timeout=TABLE_WAIT)
    except subprocess.TimeoutExpired:
        return None
    return time.monotonic() - start


@pytest.fixture(scope="module", autouse=True)
def defaults(tmp_path_factory, nginx, postgres_port, clients):
    """Each client's card, and its time under each of the card's rules that stop a call.

    An audit with the table's wait would take each probe in turn. Here they all wait at once, beside the other tests.
    """
    upstreams = {name: f"tcp://127.0.0.1:{postgres_port}" if name == "psql" else nginx.http for name in DEFAULT_CLIENTS}
    cases = {name: (upstream, 3, clients[name]()) for name, upstream in upstreams.items()}
    cards = {name: card.result() for name, card in all_at_once(tmp_path_factory.mktemp("defaults"), cases).items()}
    with ThreadPoolExecutor(3 * len(cards)) as threads:
        times = {}
        for name, card in cards.items():
            for probe in (probe for probe in card["probes"] if probe["name"] in ("connect", "first_byte", "idle")):
                times[name, probe["name"]] = threads.submit(
                    seconds_held, upstreams[name], probe["rule"], clients[name]()
                )
                time.sleep(0.5)
        yield cards, times


@pytest.mark.parametrize("name", DEFAULT_CLIENTS)
def test_the_table_of_defaults_is_true(defaults, name):
    card, times = defaults[0][name], defaults[1]
    row = re.search(rf"^\| [^|]*`{name}`[^|]*\| (.*) \|$", GUIDE, re.MULTILINE)[1]
    *timers, deadline, attempts, truncated = row.split(" | ")
    for timer, cell in zip(["connect", "first_byte", "idle"], timers, strict=True):
        # A cell is for one attempt, and the command's own start is in the time too.
        expected = None if cell == "none" else approx(float(cell.split()[0]) * int(attempts) + 1, rel=0.05, abs=2)
        assert times[name, timer].result() == expected, timer
    # A deadline would have ended the wait for the first byte too.
    assert deadline == "none" and card["deadline_ms"] is None
    assert (card["attempts"], card["accepts_truncated"]) == (int(attempts), truncated == "accepted")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("true", "never reached the proxy"),
        ('curl -qfs "$TARPIT_PROXY_DEFAULT/missing"', "exited 22 with no fault armed"),
        ('curl -qks "https://$TARPIT_PROXY_DEFAULT/"', "add --tls"),
        ("sleep 60", "did not end within 1s"),
    ],
)
def test_a_command_that_proves_nothing_is_status_2(nginx, script, reason):
    flags = ["--admin", "off", "--listen", 0, "--upstream", nginx.http, "--wait", "1s"]
    done = run(TARPIT, "audit", *flags, "--", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (2, "") and reason in done.stderr

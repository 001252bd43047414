"""curl against nginx: what each fault looks like to a caller."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from servers import HELLO, LARGE, SMALL
from support import curl, free_ports, run, wait_for

# curl's exit codes.
UNSUPPORTED_PROTOCOL, COULD_NOT_CONNECT, PARTIAL_FILE, HTTP_ERROR = 1, 7, 18, 22
TIMED_OUT, EMPTY_REPLY, SEND_ERROR, RECEIVE_ERROR, STREAM_ERROR = 28, 52, 55, 56, 92


class Caller:
    """curl in one of its modes, and a tarpit in front of nginx to suit."""

    def __init__(self, mode, proxy, nginx, ca, identity):
        self.http2 = mode == "h2"
        self.scheme = "http" if mode == "http" else "https"
        self.options = ["--http2" if self.http2 else "--http1.1", "--cacert", ca.cert]
        self.tarpit = None
        keys = {} if mode == "http" else {"tls": identity.yaml}
        self.launch = lambda *rules: proxy(nginx.http, *rules, **keys)

    def start(self, *rules):
        self.tarpit = self.launch(*rules)
        return self.tarpit

    def get(self, path, *options, **limits):
        return curl(self.tarpit.url(path, self.scheme), *self.options, *options, **limits)


@pytest.fixture(params=["http", "https", "h2"])
def caller(request, proxy, nginx, ca, identity):
    return Caller(request.param, proxy, nginx, ca, identity)


def test_downloads_pass_intact(caller):
    tarpit = caller.start()
    whole = caller.get("/large")
    assert (whole.exit, whole.status, whole.facts["http_version"]) == (0, 200, "2" if caller.http2 else "1.1")
    assert whole.body == LARGE
    assert caller.get("/gzip", "--compressed").body == LARGE
    assert caller.get("/large", "--range", "1000-1999").body == LARGE[1000:2000]
    assert caller.get("/large", "--head").headers["content-length"] == str(len(LARGE))
    assert caller.get("/large", "--header", f"if-none-match: {whole.headers['etag']}").status == 304
    assert caller.get("/empty").status == 204
    assert caller.get("/missing").status == 404
    tarpit.expect("requests_total", 7, outcome="forwarded")
    assert tarpit.metric("connection_errors_total") == 0


@pytest.mark.parametrize("header", ["expect: 100-continue", "transfer-encoding: chunked"])
def test_uploads_pass_intact(caller, nginx, header):
    caller.start()
    path = f"uploads/{uuid.uuid4()}"
    assert caller.get(f"/{path}", "--upload-file", nginx.www / "large", "--header", header).status == 201
    assert (nginx.www / path).read_bytes() == LARGE


@pytest.mark.parametrize("version", ["--http1.0", "--http1.1"])
@pytest.mark.parametrize("path", ["/", "/trailer"])
def test_an_answer_is_the_same_as_a_direct_one(proxy, nginx, version, path):
    def lines(url):
        transfer = curl(url, version, "--include")
        assert (transfer.exit, transfer.status) == (0, 200)
        return [line for line in transfer.body.splitlines() if not line.startswith(b"Date:")]

    assert lines(proxy(nginx.http).url(path)) == lines(nginx.http + path)


@pytest.mark.parametrize(
    ("rule", "on_http1", "on_http2", "arrives"),
    [
        ("reset: request", RECEIVE_ERROR, STREAM_ERROR, 0),
        ("reset: response", RECEIVE_ERROR, STREAM_ERROR, 0),
        ("reset: { at: response, bytes: 1000 }", RECEIVE_ERROR, STREAM_ERROR, 1000),
        ("reset: { scope: connection }", RECEIVE_ERROR, RECEIVE_ERROR, 0),
        ("close: request", EMPTY_REPLY, PARTIAL_FILE, 0),
        ("close: response", EMPTY_REPLY, PARTIAL_FILE, 0),
        ("close: { at: response, bytes: 1000 }", PARTIAL_FILE, PARTIAL_FILE, 1000),
        ("corrupt: framing", UNSUPPORTED_PROTOCOL, EMPTY_REPLY, 0),
        ("respond: 503", HTTP_ERROR, HTTP_ERROR, 0),
    ],
)
def test_a_fault_that_ends_the_exchange(caller, rule, on_http1, on_http2, arrives):
    tarpit = caller.start(rule)
    transfer = caller.get("/small", "--fail")
    # On HTTP/2, curl may be acknowledging settings when a reset arrives.
    seen = RECEIVE_ERROR if caller.http2 and transfer.exit == SEND_ERROR else transfer.exit
    assert seen == (on_http2 if caller.http2 else on_http1), transfer.error
    assert transfer.body == SMALL[:arrives]
    tarpit.expect("requests_total", 1, outcome="injected")
    tarpit.expect("faults_total", 1)


@pytest.mark.parametrize(
    ("rule", "arrives"),
    [("hang: accept", 0), ("hang: request", 0), ("hang: response", 0), ("hang: { at: response, bytes: 1000 }", 1000)],
)
def test_a_hang_times_out_and_leaves_nothing_behind(caller, rule, arrives):
    tarpit = caller.start(rule)
    transfer = caller.get("/small", max_time=1)
    assert (transfer.exit, transfer.body) == (TIMED_OUT, SMALL[:arrives])
    tarpit.expect("faults_total", 1)
    tarpit.expect("requests_total", 1, outcome="abandoned")
    for gauge in ("in_flight", "faults_active", "connections_open"):
        tarpit.expect(gauge, 0)


@pytest.mark.parametrize("rule", ["hang: accept", "hang: request", "hang: { at: response, bytes: 1000 }"])
def test_a_lifted_hang_goes_on_unharmed(caller, rule):
    tarpit = caller.start(rule)
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(caller.get, "/large")
        tarpit.expect("faults_active", 1)
        assert not pending.done()
        tarpit.lift()
        assert pending.result().exit == 0
        assert pending.result().body == LARGE


@pytest.mark.parametrize(
    ("rule", "at_least"),
    [("delay: 300ms", 0.3), ("throttle: 16KiB/s", 0.4), ("drip: { size: 2KiB, gap: 100ms }", 0.3)],
)
def test_a_slow_answer_is_whole(caller, rule, at_least):
    tarpit = caller.start(rule)
    transfer = caller.get("/small")
    assert (transfer.exit, transfer.body) == (0, SMALL)
    assert transfer.facts["time_total"] >= at_least
    tarpit.expect("requests_total", 1, outcome="forwarded")


def test_a_corrupt_body_goes_unnoticed(caller):
    caller.start("corrupt: body")
    transfer = caller.get("/small")
    assert (transfer.exit, transfer.status, transfer.body[0]) == (0, 200, SMALL[0] ^ 0xFF)
    changed = sum(a != b for a, b in zip(transfer.body, SMALL, strict=True))
    assert 0.002 < changed / len(SMALL) < 0.03


@pytest.mark.parametrize(("kind", "code"), [("refuse", COULD_NOT_CONNECT), ("blackhole", TIMED_OUT)])
def test_an_outage_stops_connects_until_lifted(caller, kind, code):
    tarpit = caller.start(f"outage: {kind}")
    transfer = caller.get("/", "--connect-timeout", 0.3)
    assert (transfer.exit, transfer.facts["time_connect"]) == (code, 0)
    tarpit.lift()
    assert caller.get("/").body == HELLO


def test_starve_queues_and_then_sheds(caller):
    tarpit = caller.start("starve: { workers: 1, queue: 1, hold: 1h }")
    with ThreadPoolExecutor() as pool:
        pending = [pool.submit(caller.get, "/") for _ in range(2)]
        tarpit.expect("in_flight", 2)
        assert caller.get("/", "--fail").exit == HTTP_ERROR
        tarpit.lift()
        assert [transfer.result().body for transfer in pending] == [HELLO, HELLO]


@pytest.mark.parametrize(("stage", "served"), [("request", 0), ("response", 1)])
def test_the_stage_decides_whether_nginx_did_the_work(proxy, nginx, stage, served):
    tarpit = proxy(nginx.http, f"name: lost, first: 1, respond: {{ status: 504, body: sorry, at: {stage} }}")
    target = f"/?{uuid.uuid4()}"
    transfer = curl(tarpit.url(target))
    assert (transfer.status, transfer.body, transfer.headers["x-tarpit-fault"]) == (504, b"sorry", "lost")
    # nginx logs in order, so a later request shows that the log is complete.
    curl(tarpit.url(f"{target}-later"))
    wait_for(lambda: nginx.served(f"{target}-later"), "nginx's log")
    assert nginx.served(target) == served


def test_a_request_chooses_its_fault(proxy, nginx):
    url = proxy(nginx.http, envoy_headers=True).url()
    assert curl(url).status == 200
    assert curl(url, "--header", "x-envoy-fault-abort-request: 429").status == 429
    assert curl(url, "--header", "x-envoy-fault-delay-request: 200").facts["time_total"] >= 0.2


def test_a_missing_upstream_is_not_taken_for_a_fault(proxy):
    tarpit = proxy(f"127.0.0.1:{free_ports(1)[0]}")
    transfer = curl(tarpit.url())
    assert (transfer.status, transfer.headers["x-tarpit-error"]) == (502, "upstream_refused")
    tarpit.expect("requests_total", 1, outcome="upstream_error")


def test_promtool_accepts_the_metrics(proxy, nginx):
    rules = ["delay: 1ms", "match: { route: small }, reset: response", "match: { path: /large }, hang: request"]
    tarpit = proxy(nginx.http, *rules, routes={"small": {"path": "/small"}})
    assert curl(tarpit.url("/")).exit == 0
    assert curl(tarpit.url("/small")).exit == RECEIVE_ERROR
    assert curl(tarpit.url("/large"), max_time=0.5).exit == TIMED_OUT
    assert curl(tarpit.url("/"), "--request", "NOT A METHOD").status == 400
    tarpit.expect("connection_errors_total", 1, cause="malformed_request")
    tarpit.lift()
    done = run("promtool", "check", "metrics", input=tarpit.scrape())
    assert (done.returncode, done.stdout + done.stderr) == (0, "")

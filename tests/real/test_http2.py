"""nghttp and h2load, and every pairing of the caller's version with the upstream's."""

import re
import uuid

import pytest

from servers import HELLO, LARGE, SMALL
from support import curl, run

UPSTREAMS = ["http", "h2c", "https", "https_http1"]


@pytest.fixture
def pair(proxy, nginx, ca, identity):
    def start(scheme, upstream):
        keys = {"tls": identity.yaml} if scheme == "https" else {}
        if upstream.startswith("https"):
            keys["upstream_tls"] = {"ca": ca.cert}
        return proxy(getattr(nginx, upstream), **keys)

    return start


@pytest.mark.parametrize("upstream", UPSTREAMS)
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_nghttp_in_each_pairing(pair, nginx, scheme, upstream):
    tarpit = pair(scheme, upstream)
    assert run("nghttp", tarpit.url("/large", scheme), text=False, check=True).stdout == LARGE

    frames = run("nghttp", "--verbose", tarpit.url("/trailer", scheme), check=True).stdout
    assert f"x-seen-protocol: {'HTTP/2.0' if upstream in ('h2c', 'https') else 'HTTP/1.1'}" in frames
    assert "x-checksum: abc" in frames

    path = f"uploads/{uuid.uuid4()}"
    run("nghttp", "--header", ":method: PUT", "--data", nginx.www / "large", tarpit.url(f"/{path}", scheme), check=True)
    assert (nginx.www / path).read_bytes() == LARGE


@pytest.mark.parametrize("upstream", UPSTREAMS)
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_http1_caller_in_each_pairing(pair, nginx, ca, scheme, upstream):
    tarpit = pair(scheme, upstream)
    options = ["--http1.1", "--cacert", ca.cert]
    transfer = curl(tarpit.url("/large", scheme), *options)
    assert transfer.headers["x-seen-protocol"] == ("HTTP/2.0" if upstream == "h2c" else "HTTP/1.1")
    assert transfer.body == LARGE

    path = f"uploads/{uuid.uuid4()}"
    assert curl(tarpit.url(f"/{path}", scheme), *options, "--upload-file", nginx.www / "large").status == 201
    assert (nginx.www / path).read_bytes() == LARGE


@pytest.mark.parametrize("upstream", UPSTREAMS)
@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("version", ["--h1", "--max-concurrent-streams=10"], ids=["http1", "http2"])
def test_h2load_in_each_pairing(pair, version, scheme, upstream):
    tarpit = pair(scheme, upstream)
    report = run("h2load", version, "--requests=200", "--clients=4", tarpit.url("/small", scheme), check=True).stdout
    assert "200 succeeded, 0 failed, 0 errored, 0 timeout" in report
    assert f"({200 * len(SMALL)}) data" in report
    tarpit.expect("requests_total", 200, outcome="forwarded", code=200)


def test_an_http1_caller_reaches_an_upstream_with_only_http2(proxy, nginx, ca, identity):
    # nginx cannot refuse HTTP/1.1, so a second tarpit does.
    only_http2 = proxy(nginx.h2c, tls=identity.yaml | {"alpn": ["h2"]})
    assert curl(only_http2.url("/", "https"), "--http1.1", "--cacert", ca.cert).exit == 35
    assert curl(proxy(only_http2.url("", "https"), upstream_tls={"ca": ca.cert}).url()).body == HELLO


@pytest.mark.parametrize(
    ("rule", "frame", "code"),
    [
        ("reset: request", "RST_STREAM", "INTERNAL_ERROR"),
        ("reset: { code: REFUSED_STREAM }", "RST_STREAM", "REFUSED_STREAM"),
        ("reset: { code: 8 }", "RST_STREAM", "CANCEL"),
        ("reset: { scope: connection, code: ENHANCE_YOUR_CALM }", "GOAWAY", "ENHANCE_YOUR_CALM"),
        ("close: request", "GOAWAY", "NO_ERROR"),
    ],
)
def test_the_frame_that_a_fault_sends(proxy, nginx, rule, frame, code):
    frames = run("nghttp", "--verbose", proxy(nginx.h2c, rule).url()).stdout
    assert re.findall(r"recv (RST_STREAM|GOAWAY) frame.*\n.*error_code=(\w+)", frames)[:1] == [(frame, code)]
    assert ":status:" not in frames


def test_a_reset_stream_spares_the_others(proxy, nginx):
    tarpit = proxy(nginx.h2c, "every: 4, reset: request")
    report = run("h2load", "--requests=400", "--clients=1", "--max-concurrent-streams=20", tarpit.url()).stdout
    assert "300 succeeded, 100 failed" in report


@pytest.mark.parametrize("upstream", ["http", "h2c"])
def test_thousands_of_hung_streams_do_not_block_another(proxy, spawn, nginx, upstream):
    tarpit = proxy(getattr(nginx, upstream), "first: 2000, hang: request")
    spawn("h2load", "--requests=2100", "--clients=1", "--max-concurrent-streams=2001", tarpit.url())
    tarpit.expect("requests_total", 100, outcome="forwarded", code=200)
    assert (tarpit.metric("in_flight"), tarpit.metric("connections_open")) == (2000, 1)


def test_more_streams_than_the_upstream_allows(proxy, spawn, nginx):
    # nginx allows 128 on a connection, and lifting the hang sends it 500 at once.
    tarpit = proxy(nginx.h2c, "hang: request")
    load = spawn("h2load", "--requests=500", "--clients=1", "--max-concurrent-streams=500", tarpit.url("/small"))
    tarpit.expect("in_flight", 500)
    tarpit.lift()
    assert load.wait() == 0
    assert "status codes: 500 2xx" in load.log

"""Real clients call real servers directly, then through a proxy with no rule. Both sides must see the same."""

import gzip
import re
from contextlib import ExitStack, suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from urllib.parse import quote

import grpc
import pytest

import recording_clients as clients
from grpc_service import Service, channel
from recording_clients import Call
from recording_servers import HERE, javac, start_all
from servers import HELLO, LARGE, SMALL
from support import PATIENCE


def sized(status, body, *headers):
    return [status, *headers, f"Content-Length: {len(body)}"], body


COOKIES = ["Set-Cookie: a=1; Path=/", "Set-Cookie: b=2; Path=/; Expires=Fri, 01 Jan 2100 00:00:00 GMT"]
ANSWERS = {
    "ok": sized("200 OK", b"hello", "Content-Type: text/plain"),
    "health": sized("200 OK", b"up"),
    "pay": sized("200 OK", b"paid"),
    "large": sized("200 OK", LARGE),
    "stream": (["200 OK"], LARGE),
    "none": (["204 No Content"], b""),
    "same": (["304 Not Modified", 'ETag: "v1"'], b""),
    "part": sized("206 Partial Content", b"ell", "Content-Range: bytes 1-3/5"),
    "gzip": sized("200 OK", gzip.compress(SMALL), "Content-Encoding: gzip", "Vary: Accept-Encoding"),
    "relative": sized("302 Found", b"moved", "Location: /ok?from=relative"),
    "absolute": sized("307 Temporary Redirect", b"moved", "Location: ORIGIN/ok?from=absolute"),
    "login": sized("200 OK", b"welcome", *COOKIES),
    "repeats": sized("200 OK", b"tags", "X-Tag: b", "X-Other: 1", "X-Tag: a", "x-MiXed: caf\xe9", "X-Empty: "),
    "denied": sized("401 Who Goes There", b"no", 'WWW-Authenticate: Basic realm="shop"'),
    "busy": sized("503 Service Unavailable", b"later", "Retry-After: 120"),
    "crash": (["200 OK"], SMALL),
}

JSON = ("Content-Type: application/json",)
CALLS = [
    Call("get", 200, "GET", "/ok"),
    Call("head", 200, "HEAD", "/large"),
    Call("head-stream", 200, "HEAD", "/stream"),
    Call("post", 200, "POST", "/ok", JSON, "length", b'{"a": 1}'),
    Call("post-nothing", 200, "POST", "/ok", (), "length"),
    Call("post-expect", 200, "POST", "/ok", (), "expect", SMALL),
    Call("large", 200, "PUT", "/large", (), "length", LARGE),
    Call("large-chunked", 200, "POST", "/stream", (), "chunked", LARGE),
    Call("patch", 204, "PATCH", "/none", JSON, "length", b"{}"),
    Call("delete", 204, "DELETE", "/none"),
    Call("options", 200, "OPTIONS", "/ok", ("Origin: https://shop.example",)),
    Call("not-modified", 304, "GET", "/same", ('If-None-Match: "v1"',)),
    Call("range", 206, "GET", "/part", ("Range: bytes=1-3",)),
    Call("gzip", 200, "GET", "/gzip", ("Accept-Encoding: gzip",)),
    Call("redirect", 302, "GET", "/relative"),
    Call("redirect-post", 307, "POST", "/absolute", JSON, "length", b"{}"),
    Call("cookies-given", 200, "GET", "/ok", ("Cookie: x=1; y=2",)),
    Call("cookies-set", 200, "GET", "/login"),
    Call("repeats", 200, "GET", "/repeats", ("X-Tag: b", "X-Other: 1", "X-Tag: a", "x-MiXed: A,  b")),
    Call("long-header", 401, "GET", "/denied", (f"Authorization: Bearer {'x' * 3000}",)),
    Call("escapes", 200, "GET", "/ok/a%20b/%c3%A9;v=1/@:,?a=%2F+b&&c=?/&d"),
    Call("dots", 200, "GET", "/ok//a/./b/../c"),
    Call("empty-query", 200, "GET", "/ok?"),
    Call("busy", 503, "GET", "/busy"),
    Call("brackets", None, "GET", "/ok/[1]?ids[]=1&f={a|b}^\\"),
    Call("bad-escape", None, "GET", "/ok?off=100%"),
    Call("quotes", None, "GET", '/ok/"<`>?q="a"&b<c>`d`'),
    Call("crash", None, "GET", "/crash"),
    Call("after-crash", 200, "GET", "/ok"),
]
# The other calls can be refused or fail, which a server does differently in each version of HTTP.
ORDINARY = [call for call in CALLS if call.status]

# Each has its function, its mode, and the scheme of the upstream that speaks as it does.
CLIENTS = {
    "curl": (clients.curl, "--http1.1", "http"),
    "curl-tls": (clients.curl, "--http1.1", "https"),
    "curl-h2c-offer": (clients.curl, "--http2", "http"),
    "curl-h2c": (clients.curl, "--http2-prior-knowledge", "h2c"),
    "curl-h2": (clients.curl, "--http2", "https"),
    "http.client": (clients.http_client, None, "http"),
    "requests": (clients.requests_session, None, "http"),
    "requests-tls": (clients.requests_session, None, "https"),
    "node": (clients.node, "http1", "http"),
    "node-h2c": (clients.node, "http2", "h2c"),
    "node-h2": (clients.node, "http2", "https"),
    "nghttp": (clients.nghttp, None, "h2c"),
    "java": (clients.java, "http1", "http"),
    "java-h2c-offer": (clients.java, "default", "http"),
    "java-h2": (clients.java, "default", "https"),
    "half-close": (clients.http_client, "half-close", "http"),
}
HTTP2 = ("curl-h2c", "curl-h2", "node-h2c", "node-h2", "nghttp", "java-h2")
# Each of these offers `Upgrade: h2c`, and is otherwise like the client beside it.
OFFERS = {"curl-h2c-offer": "curl", "java-h2c-offer": "java"}
SERVERS = {"http": ["tomcat", "node", "nginx", "gunicorn"], "h2c": ["tomcat", "node", "nginx"]}
SERVERS["https"] = SERVERS["h2c"]
PAIRS = [
    (client, server)
    for client, (_, mode, scheme) in CLIENTS.items()
    # Node and nginx take a half-close to mean that the client has left.
    for server in (["tomcat", "gunicorn"] if mode == "half-close" else SERVERS[scheme])
    if client not in OFFERS
]

# These describe one hop in one version of HTTP.
HOP = ("connection", "keep-alive", "transfer-encoding", "upgrade", "http2-settings")


def parse_headers(lines):
    headers = [(name, value.strip()) for name, value in (re.match("(.[^:]*):(.*)", line).groups() for line in lines)]
    names = [name.lower() for name, _ in headers]
    # Repeats of a header are grouped at the place of the first. HTTP/2 gives its pseudo-headers no order.
    headers.sort(key=lambda header: (-1, header[0]) if header[0][0] == ":" else (names.index(header[0].lower()), ""))
    # The two runs are not in the same second.
    return [(name, "NOW" if name.lower() == "date" else value) for name, value in headers]


def parse_heads(text):
    """A client can see several heads for one call: a 1xx, or a redirect that it follows."""
    heads = []
    for block in re.split(r"\n+(?=HTTP/)", text.strip()):
        first, *lines = block.split("\n")
        version, status, reason = (*first.split(" ", 2), "")[:3]
        # A 1xx gets its standard reason phrase.
        reason = "" if re.fullmatch(r"1\d\d", status) else reason.strip()
        heads.append({"version": version, "status": status, "reason": reason, "headers": parse_headers(lines)})
    return heads


def escaped(text):
    """tarpit escapes these four in a target."""
    return re.sub('["<>`]', lambda found: quote(found[0]), text)


class Bench:
    """Gives, by the name of a call, the `answers` and `body` that a client saw and the `requests` that a server saw."""

    def __init__(self, folder, servers, ca):
        self.folder, self.servers, self.ca, self.known = folder, servers, ca, {}

    def port(self, server, scheme):
        return self.servers[server].ports[scheme]

    def upstream(self, server, scheme):
        return f"{scheme}://127.0.0.1:{self.port(server, scheme)}"

    def direct(self, client, server):
        if (client, server) not in self.known:
            seen = self.observe(client, server, self.port(server, CLIENTS[client][2]))
            # Two runs that failed alike would prove nothing.
            for call in ORDINARY:
                assert str(call.status) in [answer["status"] for answer in seen[call.name]["answers"]], call.name
                assert seen[call.name]["requests"][0]["body"] == sha256(call.body).hexdigest(), call.name
            self.known[client, server] = seen
        return self.known[client, server]

    def observe(self, client, server, port, calls=CALLS):
        (function, mode, scheme), server = CLIENTS[client], self.servers[server]
        origin = f"{'https' if scheme == 'https' else 'http'}://127.0.0.1:{port}"
        # Over HTTP/2, tarpit resets a stream whose target has these characters unescaped.
        calls = [call for call in calls if call.name != "quotes" or client not in HTTP2]
        calls = [replace(call, headers=(*call.headers, f"X-Call: {call.name}")) for call in calls]
        seen, peers = {}, {}
        server.take_record()
        with TemporaryDirectory(dir=self.folder) as name:
            folder = Path(name)
            clients.prepare(folder, calls)
            function(mode, folder, calls, origin, self.ca.cert)
            for call in calls:
                head = (folder / f"{call.name}.head").read_text("latin-1").replace(origin, "ORIGIN")
                body = b"" if head.startswith("error") else (folder / f"{call.name}.body").read_bytes()
                seen[call.name] = {"answers": parse_heads(head), "body": sha256(body).hexdigest(), "requests": []}

        # An https upstream gets its own name as `Host`, and another gets the one that the client sent.
        host = f"127.0.0.1:{server.ports['https'] if scheme == 'https' else port}"
        for peer, version, method, target, digest, *lines in server.take_record():
            headers = parse_headers(line.replace(host, "HOST") for line in lines)
            request = {"version": version, "method": method, "target": escaped(target), "headers": headers}
            # Connections are numbered as they first appear, so that their reuse is compared too.
            request |= {"body": digest, "connection": peers.setdefault(peer, len(peers))}
            seen[next(value for name, value in headers if name.lower() == "x-call")]["requests"].append(request)
        return seen


def in_any_version(seen):
    """Leaves out of one call what depends on the version of HTTP."""

    def strip(message):
        headers = [("host" if name == ":authority" else name.lower(), value) for name, value in message["headers"]]
        headers = sorted((h for h in headers if h[0] not in (*HOP, "expect", ":scheme", ":status")), key=lambda h: h[0])
        return message | {"version": None, "reason": None, "connection": None, "headers": headers}

    answers = [strip(answer) for answer in seen["answers"] if answer["status"] != "101"]
    return {"answers": answers, "body": seen["body"], "requests": [strip(request) for request in seen["requests"]]}


def assert_same(one, other, view=lambda seen: seen):
    """Compares the calls of `one`, and shows the first that differs."""
    different = [name for name in one if view(one[name]) != view(other[name])]
    assert [view(one[name]) for name in different[:1]] == [view(other[name]) for name in different[:1]], different


@pytest.fixture(scope="module")
def bench(tmp_path_factory, ca, identity):
    folder = tmp_path_factory.mktemp("transparency")
    javac(HERE / "RecordingClient.java", folder)
    with ExitStack() as stack:
        yield Bench(folder, start_all(stack, folder, ANSWERS, identity), ca)


@pytest.fixture
def wire(proxy, ca, identity):
    """`wire(upstream)` starts a proxy with no rule, which speaks TLS if its upstream does."""
    tls = {"tls": identity.yaml, "upstream_tls": {"ca": ca.cert}}
    return lambda upstream: proxy(upstream, **(tls if upstream.startswith("https") else {}))


@pytest.mark.parametrize(("client", "server"), PAIRS)
def test_both_sides_see_the_same(bench, wire, client, server):
    tarpit = wire(bench.upstream(server, CLIENTS[client][2]))
    assert_same(bench.observe(client, server, tarpit.port), bench.direct(client, server))


@pytest.mark.parametrize("server", SERVERS["http"])
@pytest.mark.parametrize("client", OFFERS)
def test_an_offer_of_h2c_is_dropped_and_nothing_else(bench, wire, client, server):
    proxied = bench.observe(client, server, wire(bench.upstream(server, "http")).port)
    assert_same(proxied, bench.direct(OFFERS[client], server))

    # Tomcat takes the offer when it gets one, and Java would then wait in vain for a 100.
    calls = [call for call in ORDINARY if call.framing != "expect"]
    offered = bench.observe(client, server, bench.port(server, "http"), calls)
    assert_same(offered, proxied, lambda seen: in_any_version(seen | {"requests": []}))


@pytest.mark.parametrize("server", ["tomcat", "node"])
@pytest.mark.parametrize(("client", "scheme"), [("curl", "h2c"), ("node-h2c", "http")])
def test_a_change_of_version_keeps_the_rest(bench, wire, client, scheme, server):
    proxied = bench.observe(client, server, wire(bench.upstream(server, scheme)).port, ORDINARY)
    assert_same(proxied, bench.direct(client, server), in_any_version)


def test_a_rule_hits_javas_default_client_in_front_of_tomcat(bench, proxy):
    calls = [Call("health", 200, "GET", "/health"), *(Call(f"pay-{n}", 200, "GET", "/pay") for n in range(5))]
    direct = bench.observe("java-h2c-offer", "tomcat", bench.port("tomcat", "http"), calls)
    # Tomcat takes the offer, so later requests would be hidden from a proxy that passed it on.
    assert [(s["answers"][0]["version"], s["answers"][0]["status"]) for s in direct.values()] == [("HTTP/2", "200")] * 6

    tarpit = proxy(bench.upstream("tomcat", "http"), "respond: 503, match: { path: /pay }")
    seen = bench.observe("java-h2c-offer", "tomcat", tarpit.port, calls)
    assert [(s["answers"][0]["status"], len(s["requests"])) for s in seen.values()] == [("200", 1)] + [("503", 0)] * 5
    tarpit.expect("requests_total", 1, outcome="forwarded", code=200)
    tarpit.expect("requests_total", 5, code=503)
    assert tarpit.metric("requests_total") == 6


class RecordingService(Service):
    def __init__(self, identity):
        self.seen = []
        super().__init__(identity)

    def unary(self, request, context):
        self.seen.append((tuple(context.invocation_metadata()), sha256(request).hexdigest()))
        return super().unary(request, context)


# Each has its method, its messages, its options, and the code that it ends with.
RPCS = [
    ("Unary", [b""], {}, "OK"),
    ("Unary", [b"ping"], {"metadata": [("x-tag", "b"), ("x-tag", "a"), ("x-tag", "")]}, "OK"),
    ("Unary", [b"ping"], {"metadata": [("x-raw-bin", b"\x00\xfe")]}, "OK"),
    ("Unary", [b"ping"], {"metadata": [("authorization", "Bearer token")]}, "OK"),
    ("Unary", [LARGE], {}, "OK"),
    ("Unary", [HELLO * 1000], {"compression": grpc.Compression.Gzip}, "OK"),
    ("Split", [b"a b c"], {}, "OK"),
    ("Join", [SMALL] * 100, {}, "OK"),
    ("Chat", [b"one", b"two"], {}, "OK"),
    ("Chat", [], {}, "OK"),
    ("Fail", [b""], {}, "NOT_FOUND"),
    ("Missing", [b""], {}, "UNIMPLEMENTED"),
]


@pytest.mark.parametrize("secure", [False, True], ids=["h2c", "tls"])
def test_both_sides_of_grpc_see_the_same(wire, cleanup, ca, identity, secure):
    service = cleanup.enter_context(RecordingService(identity if secure else None))

    def observe(address):
        service.seen, results = [], []
        with channel(SimpleNamespace(address=address), ca.cert if secure else None) as client:
            for method, messages, options, code in RPCS:
                # On the wire every kind of call is a pair of streams.
                call = client.stream_stream(f"/test.Echo/{method}")(iter(messages), timeout=PATIENCE, **options)
                received = []
                with suppress(grpc.RpcError):
                    received.extend(sha256(message).hexdigest() for message in call)
                assert call.code().name == code
                results.append((received, call.details(), call.initial_metadata(), call.trailing_metadata()))
        return results, service.seen

    assert observe(wire(service.upstream).address) == observe(service.upstream.partition("://")[2])

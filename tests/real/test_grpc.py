"""grpcio on both sides."""

import queue

import grpc
import pytest
from grpc import StatusCode

from grpc_service import Service, channel
from servers import LARGE
from support import PATIENCE, run


@pytest.fixture
def connect(proxy, grpc_service, cleanup):
    def start(*rules):
        tarpit = proxy(grpc_service.upstream, *rules)
        return tarpit, cleanup.enter_context(channel(tarpit))

    return start


def unary(client, method="test.Echo/Unary", timeout=PATIENCE):
    """Starts a call, whose `code()` and `result()` wait for its end."""
    return client.unary_unary(f"/{method}").future(b"ping", timeout=timeout)


def drain(stream):
    """The messages that arrive, however the stream ends."""
    messages = []
    try:
        for message in stream:
            messages.append(message)
    except grpc.RpcError:
        pass
    return messages


@pytest.mark.parametrize("secure", [False, True], ids=["h2c", "tls"])
def test_every_kind_of_call_passes(proxy, cleanup, ca, identity, secure):
    service = cleanup.enter_context(Service(identity if secure else None))
    tarpit = proxy(service.upstream, **({"tls": identity.yaml, "upstream_tls": {"ca": ca.cert}} if secure else {}))
    client = cleanup.enter_context(channel(tarpit, ca.cert if secure else None))

    assert client.unary_unary("/test.Echo/Unary")(LARGE, timeout=PATIENCE) == LARGE
    assert list(client.unary_stream("/test.Echo/Split")(b"a b c", timeout=PATIENCE)) == [b"a", b"b", b"c"]
    assert client.stream_unary("/test.Echo/Join")(iter([b"a", b"b", b"c"]), timeout=PATIENCE) == b"a b c"

    # Each message waits for the last one's answer, so buffering in either direction would deadlock.
    outbox = queue.Queue()
    chat = client.stream_stream("/test.Echo/Chat")(iter(outbox.get, None), timeout=PATIENCE)
    for word in (b"one", b"two", b"three"):
        outbox.put(word)
        assert next(chat) == word.upper()
    outbox.put(None)
    assert list(chat) == []
    tarpit.expect("requests_total", 4, outcome="forwarded", code="OK")


def test_metadata_and_trailers_pass(connect):
    _, client = connect()
    sent = [("x-tenant", "a"), ("x-raw-bin", b"\x01\xfe")]
    _, call = client.unary_unary("/test.Echo/Unary").with_call(b"", metadata=sent, timeout=PATIENCE)
    assert dict(call.initial_metadata()) == dict(sent)
    assert dict(call.trailing_metadata()) == {"x-trailer": "end", "x-trailer-bin": b"\x00\xff"}


def test_the_servers_errors_pass_and_are_counted_by_name(connect):
    tarpit, client = connect()
    call = unary(client, "test.Echo/Fail")
    assert (call.code(), call.details()) == (StatusCode.NOT_FOUND, "no such thing: 100% gone")
    assert unary(client, "test.Echo/Absent").code() == StatusCode.UNIMPLEMENTED
    for name in ("NOT_FOUND", "UNIMPLEMENTED"):
        tarpit.expect("requests_total", 1, outcome="forwarded", code=name)


def test_the_deadline_reaches_the_server(connect, grpc_service):
    _, client = connect()
    call = unary(client, "test.Echo/Wait", timeout=1)
    assert 0 < grpc_service.deadlines.get(timeout=PATIENCE) < 2
    assert call.code() == StatusCode.DEADLINE_EXCEEDED


def test_cancellation_reaches_the_server(connect, grpc_service):
    tarpit, client = connect()
    call = unary(client, "test.Echo/Wait", timeout=10 * PATIENCE)
    grpc_service.deadlines.get(timeout=PATIENCE)
    assert not grpc_service.cancelled.is_set()
    call.cancel()
    assert grpc_service.cancelled.wait(PATIENCE)
    tarpit.expect("requests_total", 1, outcome="abandoned")


@pytest.mark.parametrize(
    ("pattern", "hit"),
    [
        ("test.Echo/Unary", {"test.Echo/Unary"}),
        ("test.Echo", {"test.Echo/Unary", "test.Echo/Fail"}),
        ("test.*/Unary", {"test.Echo/Unary", "test.Other/Unary"}),
    ],
)
def test_the_matcher_chooses_calls_for_a_status(connect, pattern, hit):
    tarpit, client = connect(f"match: {{ grpc: {pattern} }}, respond: {{ grpc_status: UNAVAILABLE, body: café 5% }}")
    calls = {method: unary(client, method) for method in ("test.Echo/Unary", "test.Echo/Fail", "test.Other/Unary")}
    assert {method for method, call in calls.items() if call.code() == StatusCode.UNAVAILABLE} == hit
    assert {calls[method].details() for method in hit} == {"café 5%"}
    tarpit.expect("requests_total", len(hit), outcome="injected", code="UNAVAILABLE")


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        ("respond: { grpc_status: ABORTED, at: response, messages: 3 }", StatusCode.ABORTED),
        # grpcio throws away unread messages when a stream breaks, so it is given time to read them.
        ("reset: { at: response, messages: 3, after: 500ms }", StatusCode.INTERNAL),
        ("close: { at: response, messages: 3, after: 500ms }", StatusCode.UNAVAILABLE),
        ("hang: { at: response, messages: 3 }", StatusCode.DEADLINE_EXCEEDED),
    ],
)
def test_a_fault_after_three_messages(connect, rule, code):
    _, client = connect(rule)
    stream = client.unary_stream("/test.Echo/Split")(b"a b c d e", timeout=1.5 if "hang" in rule else PATIENCE)
    assert (drain(stream), stream.code()) == ([b"a", b"b", b"c"], code)


def test_the_messages_before_a_sudden_reset_are_sent(proxy, grpc_service):
    tarpit = proxy(grpc_service.upstream, "reset: { at: response, messages: 3 }")
    options = ["--header", "content-type: application/grpc", "--header", "te: trailers", "--data", "-"]
    done = run("nghttp", *options, tarpit.url("/test.Echo/Split"), input=b"\0\0\0\0\x09a b c d e", text=False)
    assert done.stdout == b"".join(b"\0\0\0\0\1" + word for word in (b"a", b"b", b"c"))


def test_a_shorter_stream_is_left_alone(connect):
    tarpit, client = connect("respond: { grpc_status: ABORTED, at: response, messages: 3 }")
    assert list(client.unary_stream("/test.Echo/Split")(b"a b", timeout=PATIENCE)) == [b"a", b"b"]
    assert tarpit.metric("faults_total") == 0


def test_a_fault_after_the_callers_second_message(connect):
    _, client = connect("respond: { grpc_status: DATA_LOSS, at: request, messages: 2 }")
    join = client.stream_unary("/test.Echo/Join")
    assert join(iter([b"a"]), timeout=PATIENCE) == b"a"
    assert join.future(iter([b"a", b"b", b"c"]), timeout=PATIENCE).code() == StatusCode.DATA_LOSS


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        ("reset: request", StatusCode.INTERNAL),
        ("reset: { code: REFUSED_STREAM }", StatusCode.UNAVAILABLE),
        ("reset: { code: ENHANCE_YOUR_CALM }", StatusCode.RESOURCE_EXHAUSTED),
        ("reset: { scope: connection }", StatusCode.UNAVAILABLE),
        ("respond: 503", StatusCode.UNAVAILABLE),
    ],
)
def test_the_status_that_a_transport_fault_becomes(connect, rule, code):
    _, client = connect(rule)
    assert unary(client).code() == code


def test_a_burst_of_timeouts_does_not_kill_the_connection(connect):
    tarpit, client = connect("match: { grpc: test.Other }, hang: request")
    outbox = queue.Queue()
    chat = client.stream_stream("/test.Echo/Chat")(iter(outbox.get, None), timeout=PATIENCE)
    outbox.put(b"before")
    assert next(chat) == b"BEFORE"
    calls = [unary(client, "test.Other/Unary", timeout=1) for _ in range(1000)]
    assert {call.code() for call in calls} == {StatusCode.DEADLINE_EXCEEDED}
    outbox.put(b"after")
    outbox.put(None)
    assert list(chat) == [b"AFTER"]
    tarpit.expect("in_flight", 0)

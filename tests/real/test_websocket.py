"""The websockets package on both sides: faults drawn at the handshake stay on the connection."""

import ssl
import threading
import time
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed, ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from servers import LARGE
from support import PATIENCE


@pytest.fixture(scope="module")
def upstream():
    def echo(connection):
        with suppress(ConnectionClosed):
            for message in connection:
                connection.send(message)

    with serve(echo, "127.0.0.1", 0, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.socket.getsockname()[1]}"


def dial(tarpit, scheme="ws", **options):
    # Without compression, the size of a frame is known.
    return connect(tarpit.url("/", scheme), compression=None, max_size=None, proxy=None, close_timeout=1, **options)


def exchange(client, message):
    client.send(message)
    return client.recv(PATIENCE)


@pytest.mark.parametrize("scheme", ["ws", "wss"])
def test_frames_pass_intact(proxy, upstream, ca, identity, scheme):
    secure = scheme == "wss"
    tarpit = proxy(upstream, **({"tls": identity.yaml} if secure else {}))
    with dial(tarpit, scheme, ssl=ssl.create_default_context(cafile=ca.cert) if secure else None) as client:
        assert exchange(client, "héllo") == "héllo"
        assert exchange(client, LARGE) == LARGE
        assert client.ping().wait(PATIENCE)
        tarpit.expect("requests_total", 1, outcome="forwarded", code=101)
        tarpit.expect("in_flight", 0)
    assert client.close_code == 1000
    tarpit.expect("connections_open", 0)


@pytest.mark.parametrize(
    ("rule", "at_least"),
    [
        ("delay: 200ms", 0.2),
        ("delay: { by: 200ms, at: response }", 0.2),
        ("throttle: 8KB/s", 0.2),
        ("drip: { size: 500B, gap: 50ms }", 0.2),
    ],
)
def test_every_message_is_slowed(proxy, upstream, rule, at_least):
    with dial(proxy(upstream, rule)) as client:
        for message in (LARGE[:2400], LARGE[-2400:]):
            start = time.monotonic()
            assert exchange(client, message) == message
            assert time.monotonic() - start >= at_least


@pytest.mark.parametrize("fault", ["reset", "close"])
def test_the_connection_breaks_after_a_count_of_bytes(proxy, upstream, fault):
    tarpit = proxy(upstream, f"{fault}: {{ at: response, bytes: 250 }}")
    with dial(tarpit) as client:
        # Each answer is a frame of 102 bytes.
        for _ in range(2):
            assert exchange(client, b"x" * 100) == b"x" * 100
        with pytest.raises(ConnectionClosedError):
            exchange(client, b"x" * 100)
    assert client.close_code == 1006
    tarpit.expect("faults_total", 1)


def test_a_hung_message_arrives_once_lifted(proxy, upstream):
    tarpit = proxy(upstream, "hang: { at: response, bytes: 150 }")
    with dial(tarpit) as client:
        assert exchange(client, b"a" * 100) == b"a" * 100
        client.send(b"b" * 100)
        tarpit.expect("faults_active", 1)
        with pytest.raises(TimeoutError):
            client.recv(0.2)
        tarpit.lift()
        assert client.recv(PATIENCE) == b"b" * 100


def test_a_corrupt_frame_is_a_protocol_error(proxy, upstream):
    with dial(proxy(upstream, "corrupt: body")) as client, pytest.raises(ConnectionClosedError) as closed:
        exchange(client, "hello")
    assert closed.value.sent.code == 1002


def test_the_handshake_can_be_refused(proxy, upstream):
    with pytest.raises(InvalidStatus, match="503"), dial(proxy(upstream, "respond: 503")):
        pass

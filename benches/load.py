"""Sends traffic. Any error or bad status raises, so that it cannot pass for speed."""

import json
import re
import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.client import HTTPResponse

from rig import HOST, Failure, Rig
from servers import Json

TLS_CIPHER = "TLS_AES_128_GCM_SHA256"

# Only `done` is defined, so no Lua runs for each request.
_WRK_SUMMARY = """
function done(s, latency)
  local e = s.errors
  print(string.format("[%d, %d, %d, %d, %d, %d]", s.requests, s.bytes, s.duration,
    e.connect + e.read + e.write + e.timeout, e.status, latency:percentile(99)))
end
"""


@dataclass(frozen=True)
class Work:
    requests: int
    size: int
    seconds: float
    p99_ms: float = 0


def wrk(
    rig: Rig,
    port: int,
    path: str,
    connections: int,
    seconds: int,
    core: int | None = None,
    *,
    script: str = "",
    scheme: str = "http",
    may_fail: bool = False,
) -> Work:
    """`script` is Lua that sets up the request. With `may_fail`, a broken connection counts as a request too."""
    flags = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "60s"]
    lua = rig.write(".lua", script + _WRK_SUMMARY)
    output = rig.run(["wrk", *flags, "-s", lua, f"{scheme}://{HOST}:{port}{path}"], seconds + 60, core)
    requests, size, microseconds, broken, refused, p99 = json.loads(output.splitlines()[-1])
    if ((broken or refused) and not may_fail) or not requests + broken:
        raise Failure(f"wrk saw errors or no replies\n{output}")
    return Work(requests + broken, size, microseconds / 1e6, p99 / 1000)


def post_of(size: int) -> str:
    """A script for `wrk`."""
    return f'wrk.method = "POST"\nwrk.body = string.rep("x", {size})\n'


def h2load(rig: Rig, url: str, flags: list[str], expect: str, seconds: int) -> Work:
    """Runs h2load, whose output must hold `expect`: the protocol or cipher that it was meant to agree on."""
    output = rig.run(["h2load", f"--duration={seconds}", *flags, url], timeout=seconds + 60)
    clean = re.search(
        r"([1-9]\d*) succeeded, 0 failed, 0 errored, 0 timeout\n.* 0 3xx, 0 4xx, 0 5xx\ntraffic: \S+ \((\d+)\)", output
    )
    if not clean or expect not in output:
        raise Failure(f"h2load saw errors, no replies or no {expect!r}\n{output}")
    return Work(int(clean[1]), int(clean[2]), seconds)


def built_in(rig: Rig, port: int, path: str, pace: Json, seconds: int) -> int:
    """Runs tarpit's own generator on the proxy core, and returns how many requests were answered within the time."""
    experiment = {
        # An experiment needs a proxy. This one stays idle, so that only the generator is measured.
        "proxies": {"idle": {"listen": 0, "upstream": f"{HOST}:{port}"}},
        "load": {"bench": {"to": f"http://{HOST}:{port}{path}", **pace}},
        "phases": [{"name": "steady", "for": f"{seconds}s"}],
        "expect": [{"failed": "= 0"}],
    }
    file, report = rig.write(".json", json.dumps(experiment)), rig.write(".json")
    command = [rig.tarpit, "experiment", file, "--threads", 1, "--admin", "off", "--json", report]
    rig.run(command, seconds + 60, rig.proxy_core)
    # Not `sent`, which counts what was due, however late it went.
    goodput: float = json.loads(report.read_text())["results"][0]["goodput"]
    return round(goodput * seconds)


@contextmanager
def connect(port: int, count: int) -> Iterator[list[socket.socket]]:
    with ExitStack() as stack:
        connections = []
        for _ in range(count):
            connection = stack.enter_context(socket.create_connection((HOST, port), timeout=60))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Close by reset: thousands of ports in TIME_WAIT would starve the next round.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connections.append(connection)
        yield connections


def request(path: str) -> bytes:
    return f"GET {path} HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode()


def probe(connection: socket.socket, path: str, status: int) -> None:
    """Makes one request, whose reply must have this status."""
    connection.sendall(request(path))
    with HTTPResponse(connection) as reply:
        reply.begin()
        reply.read()
    if reply.status != status:
        raise Failure(f"{path} answered {reply.status}, not {status}")


class _Reply:
    """Follows one reply with a declared length, without keeping its body."""

    def __init__(self) -> None:
        self._head = b""
        self._length: int | None = None
        self.received = 0

    def read(self, connection: socket.socket, buffer: memoryview) -> bool:
        """Reads once, and says whether the reply is complete."""
        size = connection.recv_into(buffer)
        if size == 0:
            raise Failure("a connection closed before the end of its reply")
        if self._length is not None:
            self.received += size
            return self.received == self._length
        self._head += buffer[:size]
        head, ended, body = self._head.partition(b"\r\n\r\n")
        if ended:
            length = re.search(rb"\ncontent-length: *(\d+)", head, re.IGNORECASE)
            if not head.startswith(b"HTTP/1.1 200") or not length:
                raise Failure(f"unexpected reply: {head!r}")
            self._head, self._length, self.received = b"", int(length[1]), len(body)
        return self.received == self._length


def latencies_ms(port: int, path: str, seconds: float, pause: float = 0) -> list[float]:
    """Times one request after another on one connection."""
    buffer, message, latencies = memoryview(bytearray(1 << 16)), request(path), []
    with connect(port, 1) as (connection,):
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            reply, start = _Reply(), time.perf_counter()
            connection.sendall(message)
            while not reply.read(connection, buffer):
                pass
            latencies.append((time.perf_counter() - start) * 1000)
            if pause:
                time.sleep(pause)
    # The first one also dialled the origin.
    return latencies[1:]


def download_rate(port: int, path: str, count: int, timeout: float) -> float:
    """Body bytes a second over `count` downloads at once, from the first body read, so that set-up is left out."""
    buffer = memoryview(bytearray(1 << 20))
    with connect(port, count) as connections, select.epoll() as poller:
        replies = [_Reply() for _ in connections]
        pending = {
            connection.fileno(): (connection, reply) for connection, reply in zip(connections, replies, strict=True)
        }
        deadline = time.perf_counter() + timeout
        start, untimed = 0.0, 0
        for connection in connections:
            connection.sendall(request(path))
            poller.register(connection, select.EPOLLIN)
        while pending:
            if time.perf_counter() > deadline:
                raise Failure(f"{len(pending)} of {count} downloads did not end within {timeout:g} s")
            for descriptor, _ in poller.poll(1):
                connection, reply = pending[descriptor]
                if reply.read(connection, buffer):
                    poller.unregister(descriptor)
                    del pending[descriptor]
                if not untimed:
                    start, untimed = time.perf_counter(), reply.received
        return (sum(reply.received for reply in replies) - untimed) / (time.perf_counter() - start)

"""Memory where callers are idle or slow, and where proxies come and go. tarpit has the shipped sidecar's flags."""

import re
import selectors
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import load
import measure
from rig import HOST, Rig
from servers import SMALL_REPLY, Json, Origin, Proxy, Setup, call
from tables import Bound, Figure

from .core import KIB, MIB

CALLERS = 1000
SIDECAR = ["--max-buffer", "64MiB"]
# tarpit gives memory back after a quiet second.
SETTLING_SECONDS = 3


def _socket_kib(rig: Rig, proxy: Proxy, setup: Setup) -> float:
    """What the kernel holds in tarpit's own sockets, which a container's limit counts too."""
    listed = rig.run(["ss", "-tmnH", f"( sport = :{proxy.port} or dport = :{setup.upstream_port} )"], 60)
    buffers = re.findall(r"skmem:\(r(\d+),rb\d+,t\d+,tb\d+,f\d+,w(\d+)", listed)
    return sum(int(received) + int(queued) for received, queued in buffers) / KIB


def _keep_busy(connections: list[socket.socket], events: int, act: Callable[[socket.socket], object]) -> None:
    with selectors.DefaultSelector() as ready:
        for connection in connections:
            connection.setblocking(False)
            ready.register(connection, events, connection)
        end = time.monotonic() + 5
        while time.monotonic() < end:
            for key, _ in ready.select(0.1):
                with suppress(BlockingIOError):
                    act(key.data)


def after_transfers(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """1,000 connections that have each made a 1 MiB download, and then stay idle."""
    path = origin.reply_of(MIB)

    def once(proxy: Proxy) -> tuple[float, float]:
        before = proxy.process.resident_kib()
        with load.connect(proxy.port, CALLERS) as connections:
            for connection in connections:
                load.probe(connection, path, 200)
            time.sleep(SETTLING_SECONDS)
            each = (proxy.process.resident_kib() - before) / CALLERS
        time.sleep(SETTLING_SECONDS)
        return each, (proxy.process.resident_kib() - before) / KIB

    samples = measure.fresh(rig, Setup(origin, flags=SIDECAR), [], once)
    small = Bound("at most 32", lambda kib: kib <= 32)
    yield Figure("Resident KiB for each connection", measure.each(samples, lambda s: s[0]), bound=small)
    yield Figure("Resident MiB still added once they have closed", measure.each(samples, lambda s: s[1]))


def slow_callers(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """1,000 callers, each with a 64 MiB transfer that cannot go at full speed. Socket buffers are included."""
    download, chunk = load.request(origin.reply_of(64 * MIB)), bytes(64 * KIB)
    upload = f"POST /sink HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {64 * MIB}\r\n\r\n".encode()
    plain, throttle = Setup(origin, flags=SIDECAR), [{"throttle": "10KiB/s"}]
    cases: dict[str, tuple[Setup, bytes, int, Callable[[socket.socket], object]]] = {
        "Stalled readers": (plain, download, selectors.EVENT_WRITE, lambda _: time.sleep(0.001)),
        "Stalled readers, as TCP": (
            replace(plain, caller="tcp", upstream="tcp"),
            download,
            selectors.EVENT_WRITE,
            lambda _: time.sleep(0.001),
        ),
        "Throttled downloads": (replace(plain, rules=throttle), download, selectors.EVENT_READ, lambda c: c.recv(MIB)),
        "Throttled downloads from an HTTP/2 origin": (
            replace(plain, upstream="h2c", rules=throttle),
            download,
            selectors.EVENT_READ,
            lambda c: c.recv(MIB),
        ),
        "Held uploads": (
            replace(plain, rules=[{"hang": "request"}]),
            upload,
            selectors.EVENT_WRITE,
            lambda c: c.send(chunk),
        ),
    }

    def once(title: str, proxy: Proxy) -> float:
        setup, request, events, act = cases[title]
        with load.connect(proxy.port, CALLERS) as connections:
            for connection in connections:
                # The callers' own buffers would otherwise take gigabytes of this machine.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 128 * KIB)
                connection.sendall(request)
            _keep_busy(connections, events, act)
            return (proxy.process.peak_kib() + _socket_kib(rig, proxy, setup)) / KIB

    for title, (setup, *_) in cases.items():
        samples = measure.fresh(rig, setup, [], partial(once, title))
        yield Figure(f"{title}: MiB", samples, bound=Bound("under 256", lambda mib: mib < 256), style=",.0f")


def late_stalls(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """1,000 callers that each read 1 MiB of a 3 MiB download at full speed, and then stall."""
    setup, download = Setup(origin, flags=SIDECAR), load.request(origin.reply_of(3 * MIB))

    def once(proxy: Proxy) -> float:
        with load.connect(proxy.port, CALLERS) as connections:
            for connection in connections:
                # A fixed size, so that the rest of the download waits in tarpit and not here.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 * KIB)
                connection.sendall(download)
                with connection.makefile("rb") as reply:
                    reply.read(MIB)
            time.sleep(SETTLING_SECONDS)
            return (proxy.process.peak_kib() + _socket_kib(rig, proxy, setup)) / KIB

    bound = Bound("under 256", lambda mib: mib < 256)
    yield Figure("MiB, with socket buffers", measure.fresh(rig, setup, [], once), bound=bound, style=",.0f")


def churn(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """10,000 proxies made and removed through the API, each with a route, a rule and a guard of its own."""
    count = 10_000

    def once(proxy: Proxy) -> tuple[float, float]:
        resident = []
        for n in range(1, count + 1):
            keys: Json = {
                "listen": 0,
                "upstream": f"{HOST}:{origin.port}",
                "routes": {f"route-{n}": {"path": SMALL_REPLY.split("?")[0]}},
                "rules": [{"name": f"rule-{n}", "delay": "1ms"}],
                "guards": [{"name": f"guard-{n}", "timeout": "1s"}],
            }
            call(proxy.admin, f"/api/proxies/test-{n}", keys, "PUT")
            call(proxy.admin, f"/api/proxies/test-{n}", method="DELETE")
            if n in (count // 4, count):
                resident.append(proxy.process.resident_kib())
        return len(call(proxy.admin, "/metrics")) / 1e6, (resident[1] - resident[0]) / KIB

    samples = measure.fresh(rig, Setup(origin, flags=SIDECAR), [], once)
    small, flat = Bound("under 2", lambda mb: mb < 2), Bound("under 2", lambda mib: mib < 2)
    yield Figure("A scrape, MB", measure.each(samples, lambda s: s[0]), bound=small, style=".2f")
    yield Figure("Resident MiB added after the first 2,500", measure.each(samples, lambda s: s[1]), bound=flat)


CASES = [after_transfers, slow_callers, late_stalls, churn]

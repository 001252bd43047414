"""Other shapes of traffic, and each fault and guard at work."""

import os
import pwd
import re
import selectors
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import load
import measure
import servers
from load import Work
from rig import HOST, Failure, Rig
from servers import HAPROXY, NGINX, SMALL_REPLY, TARPIT, Json, Origin, Setup
from tables import Figure

from .core import CPU_PER_REQUEST, GIB, IDLE_RULES, MIB, million_requests, small_requests

CLOSE = 'wrk.headers["Connection"] = "close"\n'
_BROWSER = {
    "User-Agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/130.0 Safari/537.36",
    "Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8",
    "Accept-Encoding": "gzip, deflate, br, zstd",
    "Accept-Language": "en-GB,en;q=0.9",
    "Cookie": "; ".join(f"cookie{n}={'v' * 60}" for n in range(25)),
    "Referer": "https://shop.example/catalogue/items?page=1&sort=price",
    "Priority": "u=0, i",
    **{f"Sec-Fetch-{name}": "same-origin" for name in ("Site", "Mode", "User", "Dest")},
    **{f"Sec-Ch-Ua{name}": '"Chromium";v="130"' for name in ("", "-Mobile", "-Platform")},
}


def _beside_peers(rig: Rig, title: str, setup: Setup, peers: list[str], script: str, scheme: str = "http") -> Figure:
    def send(port: int, seconds: int) -> Work:
        return load.wrk(rig, port, SMALL_REPLY, 32, seconds, script=script, scheme=scheme)

    return Figure(f"{title}: {CPU_PER_REQUEST}", measure.cpu(rig, setup, peers, send, million_requests))


def shapes(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """HTTP/1.1 in other shapes. HAProxy and nginx share upstream connections among callers; tarpit never does."""
    setup = Setup(origin, rules=IDLE_RULES)
    yield _beside_peers(rig, "A connection for each request", setup, [HAPROXY, NGINX], CLOSE)
    unshared = _beside_peers(rig, "The same, and HAProxy shares none", replace(setup, reuse=False), [HAPROXY], CLOSE)
    yield replace(unshared, ratios={HAPROXY: 1.2})
    headers = "".join(f"wrk.headers['{name}'] = '{value}'\n" for name, value in _BROWSER.items())
    yield _beside_peers(rig, "A browser's 2.5 KiB of headers", setup, [HAPROXY, NGINX], headers)

    def handshakes(port: int, seconds: int) -> Work:
        flags = ["-connect", f"{HOST}:{port}", "-new", "-www", SMALL_REPLY, "-ciphersuites", load.TLS_CIPHER]
        made = re.search(
            r"(\d+) connections in \d+ real", rig.run(["openssl", "s_time", "-time", seconds, *flags], seconds + 60)
        )
        if not made:
            raise Failure("openssl made no connection")
        return Work(int(made[1]), 0, seconds)

    samples = measure.cpu(rig, replace(setup, tls=servers.certificate(rig)), [HAPROXY], handshakes, million_requests)
    yield Figure(f"A full TLS handshake for each request: {CPU_PER_REQUEST}", samples, style=",.0f")

    def uploads(port: int, seconds: int) -> Work:
        return load.wrk(rig, port, "/sink", 8, seconds, script=load.post_of(MIB))

    large = replace(setup, large_buffers=True, rules=IDLE_RULES[1:])
    samples = measure.cpu(rig, large, [HAPROXY], uploads, lambda work: work.requests * MIB / GIB / 1000)
    yield Figure("1 MiB uploads: CPU ms per GiB", samples, style=",.0f")


@contextmanager
def _websocket_echo() -> Iterator[int]:
    def serve(connection: socket.socket) -> None:
        with connection:
            if connection.recv(4096):
                accept = "Sec-WebSocket-Accept: 3SC6TZx4582OZaOogPVxMx5CGS0="
                head = f"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n{accept}\r\n\r\n"
                connection.sendall(head.encode())
            try:
                while data := connection.recv(4096):
                    connection.sendall(data)
            except OSError:
                pass

    def accept(server: socket.socket) -> None:
        try:
            while True:
                threading.Thread(target=serve, args=[server.accept()[0]], daemon=True).start()
        except OSError:
            pass

    with socket.create_server((HOST, 0)) as server:
        threading.Thread(target=accept, args=[server], daemon=True).start()
        yield server.getsockname()[1]
        server.shutdown(socket.SHUT_RDWR)


def websocket(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """100-byte WebSocket messages, echoed on 16 connections."""
    frame = bytes([0x82, 0x80 | 100]) + bytes(104)
    fields = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    upgrade = f"GET / HTTP/1.1\r\nHost: a\r\n{fields}Sec-WebSocket-Key: MDEyMzQ1Njc4OWFiY2RlZg==\r\n\r\n".encode()

    def send(port: int, seconds: int) -> Work:
        with load.connect(port, 16) as connections, selectors.DefaultSelector() as ready:
            for connection in connections:
                connection.sendall(upgrade)
                if not connection.recv(4096).startswith(b"HTTP/1.1 101"):
                    raise Failure("the upgrade was refused")
                connection.sendall(frame)
                ready.register(connection, selectors.EVENT_READ, connection)
            count, end = 0, time.perf_counter() + seconds
            while time.perf_counter() < end:
                for key, _ in ready.select(1):
                    if key.data.recv(4096) != frame:
                        raise Failure("a message came back changed")
                    key.data.sendall(frame)
                    count += 1
            return Work(count, 0, seconds)

    with _websocket_echo() as port:
        setup = Setup(replace(origin, port=port), rules=IDLE_RULES[:-1])
        yield Figure("CPU µs per echo", measure.cpu(rig, setup, [HAPROXY], send, million_requests))


@contextmanager
def _postgres(rig: Rig) -> Iterator[int]:
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
    if not found:
        raise Failure("PostgreSQL is not installed")
    # It refuses to run as root.
    user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else os.geteuid()
    with tempfile.TemporaryDirectory(prefix="tarpit-bench-") as folder:
        os.chown(folder, user, -1)
        port = rig.free_port()

        def run(program: str, *arguments: str) -> None:
            command = [str(found[-1] / program), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--no-sync", "--auth=trust", "--username=bench")
        run("pg_ctl", "start", "--log=log", f"--options=-h {HOST} -p {port} -k '' --fsync=off")
        try:
            rig.run(["pgbench", "-i", "-h", HOST, "-p", port, "-U", "bench", "postgres"], 120)
            yield port
        finally:
            run("pg_ctl", "stop", "--mode=immediate")


def databases(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """`pgbench --select-only` on 16 connections and `redis-benchmark` GETs on 50, alone and 100 deep."""

    def queries(port: int, seconds: int) -> Work:
        flags = ["-Sn", "-c16", f"-T{seconds}", "-h", HOST, "-p", port, "-U", "bench", "postgres"]
        return Work(int(re.findall(r"actually processed: (\d+)", rig.run(["pgbench", *flags], seconds + 60))[0]), 0, 0)

    def gets(port: int, seconds: int, depth: int = 1) -> Work:
        count = (30_000 if depth == 1 else 600_000) * seconds
        rig.run(["redis-benchmark", "-q", "-t", "get", "-n", count, "-P", depth, "-p", port], 60 * seconds)
        return Work(count, 0, 0)

    def pipelined(port: int, seconds: int) -> Work:
        return gets(port, seconds, 100)

    def through(port: int, scheme: str, key: str, pattern: str) -> Setup:
        rules = [{"match": {key: pattern.format(n)}, "delay": "1s"} for n in range(20)]
        return Setup(replace(origin, port=port), "tcp", "tcp", rules=rules, scheme=scheme)

    with _postgres(rig) as port:
        yield Figure(
            "PostgreSQL: CPU µs per query",
            measure.cpu(
                rig, through(port, "postgres", "sql", "select * from t{} *"), [HAPROXY], queries, million_requests
            ),
        )
    port = rig.free_port()
    with rig.spawn(["redis-server", "--bind", HOST, "--port", port, "--save", ""], rig.load_core) as redis:
        redis.wait_for_port(port)
        setup = through(port, "redis", "key", "session{}:*")
        yield Figure("Redis: CPU µs per GET", measure.cpu(rig, setup, [HAPROXY], gets, million_requests))
        yield Figure(
            "Redis, pipelined: CPU µs per GET", measure.cpu(rig, setup, [HAPROXY], pipelined, million_requests)
        )


def firing(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """The traffic of `http`, with a fault or a guard acting on every request. Each ratio is no fault's cost to its."""
    unavailable: Json = {"respond": {"status": 503, "at": "response"}}
    at_work: dict[str, tuple[list[Json], list[Json]]] = {
        TARPIT: ([], []),
        "delay": ([{"delay": "1ms"}], []),
        "throttle": ([{"throttle": "100KB/s"}], []),
        "drip, in 2 pieces": ([{"drip": {"size": 50, "gap": "1ms"}}], []),
        "corrupt": ([{"corrupt": "body"}], []),
        "starve": ([{"starve": 32}], []),
        "respond": ([{"respond": 503}], []),
        "reset, with the next connect": ([{"reset": "request"}], []),
        "close, with the next connect": ([{"close": "request"}], []),
        "hang and timeout": ([{"hang": "request"}], [{"timeout": "1ms"}]),
        "bulkhead, queueing": ([], [{"bulkhead": {"max": 32, "queue": 64}}]),
        "retry, 2 attempts": ([unavailable], [{"retry": {"attempts": 2, "backoff": 0}}]),
        "breaker, open": ([unavailable], [{"breaker": "50%"}]),
    }

    def send(port: int, seconds: int) -> Work:
        return load.wrk(rig, port, SMALL_REPLY, 64, seconds, may_fail=True)

    setups = {name: Setup(origin, rules=rules, guards=guards) for name, (rules, guards) in at_work.items()}
    yield Figure(CPU_PER_REQUEST, measure.cpu_of_setups(replace(rig, seconds=1), setups, send, million_requests))


def workers(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """The traffic of `http` on two workers, against one. The second shares the load's core, so this is only cost."""
    setups = {TARPIT: Setup(origin, rules=IDLE_RULES, threads=2), "tarpit with 1": Setup(origin, rules=IDLE_RULES)}
    yield Figure(CPU_PER_REQUEST, measure.cpu_of_setups(rig, setups, partial(small_requests, rig), million_requests))


CASES = [shapes, websocket, databases, firing, workers]

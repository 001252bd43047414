"""The headline figures: cost, precision, memory and control."""

import json
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import load
import measure
import servers
from load import Work
from rig import DESCRIPTORS, HOST, Failure, Rig
from servers import (
    ENVOY,
    HAPROXY,
    NGINX,
    SMALL_REPLY,
    TARPIT,
    TOXIPROXY,
    Json,
    Origin,
    Protocol,
    Proxy,
    Setup,
)
from tables import Bound, Figure

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
CPU_PER_REQUEST = "CPU µs per request"
HUNG = 15_000
PROMPT = Bound("at most 50", lambda ms: ms <= 50)

_MISSES: list[Json] = [
    {"method": ["POST", "PUT"]},
    {"method": "DELETE", "path": "/api/items/*"},
    {"path": "/healthz"},
    {"path": "/api/users/*/orders/**"},
    {"path": "/api/items/*/reviews"},
    {"path": "/static/**"},
    {"method": "GET", "path": "/api/search/**"},
    {"path": {"regex": "^/v[12]/"}},
    {"path": {"regex": r"\.(png|jpg)$"}},
    {"host": "*.example.com"},
    {"host": "admin.example.org"},
    {"headers": {"x-tenant": "test-*"}},
    {"headers": {"x-canary": "*"}},
    {"headers": {"user-agent": {"regex": "bot|crawler"}}},
    {"query": {"debug": "1"}},
    {"query": {"page": "99"}},
    {"client": "10.0.0.0/8"},
    {"client": "192.168.1.7"},
    {"grpc": "shop.Cart/Add"},
    {"method": "GET", "not": {"path": ["/api/**", "/sized/**"]}},
]
# Each of these would fail the case if it fired, and they cover both stages.
_FAULTS: list[Json] = [{"respond": 503}, {"reset": "request"}, {"reset": "response"}, {"respond": 429}]
IDLE_RULES: list[Json] = [{"match": miss, **_FAULTS[n % len(_FAULTS)]} for n, miss in enumerate(_MISSES)]
IDLE_TCP_RULES: list[Json] = [{"match": {"client": f"10.{n}.0.0/16"}, "reset": "request"} for n in range(20)]


def million_requests(work: Work) -> float:
    return work.requests / 1e6


def small_requests(rig: Rig, port: int, seconds: int) -> Work:
    return load.wrk(rig, port, SMALL_REPLY, 64, seconds)


def _delayed(origin: Origin, ms: int) -> Setup:
    return Setup(origin, rules=[{"delay": f"{ms}ms"}], peer_delay_ms=ms)


def _against(rig: Rig, setup: Setup, name: str, baseline: Setup, limit: float) -> Figure:
    setups = {TARPIT: setup, name: baseline}
    samples = measure.cpu_of_setups(rig, setups, partial(small_requests, rig), million_requests)
    return Figure(CPU_PER_REQUEST, samples, {name: limit})


@contextmanager
def _hung_requests(proxy: Proxy) -> Iterator[None]:
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < DESCRIPTORS:
        raise Failure(f"the hard limit on descriptors is below {DESCRIPTORS}")
    with load.connect(proxy.port, HUNG) as connections:
        for connection in connections:
            connection.sendall(load.request(SMALL_REPLY))
        proxy.process.wait_until(f"hold {HUNG} requests", lambda: proxy.held() == HUNG)
        yield


def http(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """HTTP/1.1 on 64 keep-alive connections with 100-byte replies. tarpit has 20 rules that do not match."""
    targets = {HAPROXY: 1.05, NGINX: 1.15, ENVOY: 0.22}
    setup = Setup(origin, rules=IDLE_RULES)
    samples = measure.cpu(rig, setup, list(targets), partial(small_requests, rig), million_requests)
    yield Figure(CPU_PER_REQUEST, samples, targets)


def tcp(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """The traffic of `http`, relayed as TCP."""
    setup = Setup(origin, "tcp", "tcp", rules=IDLE_TCP_RULES)
    samples = measure.cpu(rig, setup, [HAPROXY, TOXIPROXY], partial(small_requests, rig), million_requests)
    yield Figure(CPU_PER_REQUEST, samples, {HAPROXY: 1.1})


def bulk(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """1 MiB replies on 8 connections. HAProxy and nginx have 256 KiB buffers, and HAProxy splices TCP."""
    path = origin.reply_of(MIB)

    def send(port: int, seconds: int) -> Work:
        return load.wrk(rig, port, path, 8, seconds)

    def cpu_ms_per_gib(setup: Setup, *peers: str) -> dict[str, list[float]]:
        return measure.cpu(rig, setup, peers, send, lambda work: work.size / GIB / 1000)

    setup = Setup(origin, "tcp", "tcp", large_buffers=True, rules=IDLE_TCP_RULES)
    yield Figure("As TCP: CPU ms per GiB", cpu_ms_per_gib(setup, HAPROXY, TOXIPROXY), {HAPROXY: 1.05}, style=",.0f")
    setup = Setup(origin, large_buffers=True, rules=IDLE_RULES)
    yield Figure("As HTTP: CPU ms per GiB", cpu_ms_per_gib(setup, HAPROXY, NGINX, ENVOY), style=",.0f")


def delay(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """A 10 ms delay on one sequential connection. Excess is a call's time less the delay and a median direct call."""
    ms = 10

    def once(proxy: Proxy, seconds: int) -> tuple[float, float, float]:
        expected = ms + statistics.median(load.latencies_ms(origin.port, SMALL_REPLY, 0.2))
        calls = sorted(load.latencies_ms(proxy.port, SMALL_REPLY, seconds))
        if not calls:
            raise Failure("too few calls ended in time")
        return statistics.median(calls) - expected, calls[len(calls) * 99 // 100] - expected, calls[0]

    samples = measure.warm(rig, _delayed(origin, ms), [ENVOY, TOXIPROXY], once)
    yield Figure("Median excess, ms", measure.each(samples, lambda s: s[0]), {ENVOY: 0.25}, style=".3f")
    yield Figure("p99 excess, ms", measure.each(samples, lambda s: s[1]), {ENVOY: 0.25}, style=".3f")
    never_early = Bound(f"at least {ms}", lambda fastest: fastest >= ms)
    fastest = measure.each(samples, lambda s: s[2])
    yield Figure("Fastest call of all rounds, ms", fastest, bound=never_early, style=".3f", summary=min)

    def after_a_pause(proxy: Proxy, seconds: int) -> float:
        return statistics.median(load.latencies_ms(proxy.port, SMALL_REPLY, seconds, ms / 1000))

    floor = measure.warm(rig, Setup(origin), [HAPROXY], after_a_pause)
    yield Figure(f"A call with no delay, after a pause of {ms} ms, ms", floor, style=".3f")


def crowd(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """2,000 connections under a 100 ms delay for 10 s, connecting included. The ideal is 20,000 requests/s."""
    connections, ms = 2000, 100

    def once(proxy: Proxy) -> float:
        work = load.wrk(rig, proxy.port, SMALL_REPLY, connections, 10)
        return 100 * work.requests / work.seconds / (connections * 1000 / ms)

    samples = measure.fresh(rig, _delayed(origin, ms), [ENVOY, TOXIPROXY], once)
    yield Figure("Share of the ideal rate, %", samples, bound=Bound("at least 90", lambda share: share >= 90))


def hung(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """15,000 hung HTTP/1.1 requests under a limit of 20,000 descriptors. Envoy holds them with a long delay."""

    def once(proxy: Proxy) -> tuple[float, int]:
        if proxy.held():
            raise Failure("requests are held before any was sent")
        before = proxy.process.resident_kib()
        with _hung_requests(proxy):
            return (proxy.process.resident_kib() - before) / HUNG, proxy.process.threads()

    samples = measure.fresh(rig, Setup(origin, rules=[{"hang": "request"}], peer_delay_ms=3_600_000), [ENVOY], once)
    memory, threads = measure.each(samples, lambda s: s[0]), measure.each(samples, lambda s: s[1])
    yield Figure("Resident KiB added per request", memory, bound=Bound("at most 12", lambda kib: kib <= 12))
    yield Figure(
        "Most threads in any round", threads, bound=Bound("fewer than 10", lambda n: n < 10), style=".0f", summary=max
    )


def h2(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """HTTP/2 without TLS, on 8 connections of 16 streams. tarpit has the rules of `http`."""
    targets = {HAPROXY: 1.2, ENVOY: 0.5}
    upstreams: dict[Protocol, str] = {"h2c": "HTTP/2", "http": "HTTP/1.1"}

    def send(port: int, seconds: int) -> Work:
        return load.h2load(rig, f"http://{HOST}:{port}{SMALL_REPLY}", ["-c8", "-m16"], "protocol: h2c", seconds)

    for upstream, version in upstreams.items():
        setup = Setup(origin, "h2c", upstream, rules=IDLE_RULES)
        samples = measure.cpu(rig, setup, list(targets), send, million_requests)
        yield Figure(f"{version} origin: {CPU_PER_REQUEST}", samples, targets)


def tls(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """The traffic and rules of `http`, with the proxy ending TLS 1.3: AES-128-GCM and one P-256 certificate."""
    targets = {HAPROXY: 1.25, ENVOY: 0.5}
    # h2load, because wrk cannot fix the cipher.
    flags = ["--h1", "-c64", f"--tls13-ciphers={load.TLS_CIPHER}"]

    def send(port: int, seconds: int) -> Work:
        return load.h2load(rig, f"https://{HOST}:{port}{SMALL_REPLY}", flags, f"Cipher: {load.TLS_CIPHER}", seconds)

    setup = Setup(origin, tls=servers.certificate(rig), rules=IDLE_RULES)
    yield Figure(CPU_PER_REQUEST, measure.cpu(rig, setup, list(targets), send, million_requests), targets)


def throttle(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """The rate of throttled downloads, from the first body byte to the last, against the rate asked for."""
    rates = {"1KiB/s": KIB, "64KiB/s": 64 * KIB, "4MiB/s": 4 * MIB, "100MiB/s": 100 * MIB}
    within = Bound("within 2", lambda error: abs(error) <= 2)

    def error(rate: int, count: int, proxy: Proxy) -> float:
        size = rate * rig.seconds // count
        measured = load.download_rate(proxy.port, origin.reply_of(size), count, timeout=rig.seconds * 5 + 30)
        return 100 * (measured / rate - 1)

    for how, count in {"alone": 1, "shared by 1,000": 1000}.items():
        for text, rate in rates.items():
            measure.progress(f"  {text} {how}")
            setup = Setup(origin, rules=[{"throttle": {"rate": text, "shared": count > 1}}])
            samples = measure.fresh(rig, setup, [], partial(error, rate, count))
            yield Figure(f"{text} {how}: error, %", samples, bound=within, style="+.2f")


def hung_h2(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """100,000 hung HTTP/2 streams on 100 connections, counted by `tarpit_in_flight`."""
    count, connections = 100_000, 100

    def once(proxy: Proxy) -> float:
        flags = [f"-n{count}", f"-c{connections}", f"-m{count // connections}"]
        with rig.spawn(["h2load", *flags, f"http://{HOST}:{proxy.port}{SMALL_REPLY}"], rig.load_core) as caller:
            caller.wait_until(f"get {count} streams held", lambda: proxy.held() == count)
            return proxy.process.resident_kib() / KIB

    samples = measure.fresh(rig, Setup(origin, "h2c", "h2c", rules=[{"hang": "request"}]), [], once)
    yield Figure("Resident MiB in all", samples, bound=Bound("under 500", lambda mib: mib < 500), style=",.0f")


def rules(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """The traffic of `http` under 1,000 rules that do not match, against 20 of them."""

    def on_paths(n: int) -> Json:
        # Every other one shares the request's first two segments.
        return {"path": f"/api/items/{n + 100}/**" if n % 2 else f"/service-{n}/*/orders"}

    def mixed(n: int) -> Json:
        kinds: list[Json] = [
            {"path": "/api/**", "headers": {"x-tenant": f"t{n}"}},
            {"headers": {f"x-flag-{n}": "*"}},
            {"host": f"*.tenant-{n}.example"},
            {"path": {"regex": rf"/v\d+/thing-{n}$"}},
            {"path": f"/api/*/part-{n}"},
            {"method": "GET", "query": {"page": f"9{n}"}},
            {"client": f"10.{n % 256}.{n // 256}.0/24"},
        ]
        return kinds[n % len(kinds)]

    for kind, matcher in {"Paths": on_paths, "Headers, hosts, regexes, queries and clients": mixed}.items():
        many: list[Json] = [{"match": matcher(n), **_FAULTS[n % len(_FAULTS)]} for n in range(1000)]
        figure = _against(rig, Setup(origin, rules=many), "tarpit with 20", Setup(origin, rules=many[:20]), 1.2)
        yield replace(figure, title=f"{kind}: {figure.title}")


def guard(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """The traffic of `http` with a timeout guard that never acts, against none. Neither has rules."""
    yield _against(rig, Setup(origin, guards=[{"timeout": "10s"}]), "tarpit without", Setup(origin), 1.05)


def load_(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """The built-in generator, straight at the origin from a core of its own: on 64 connections, then open loop."""
    connections, rate, wrk = 64, 20_000, "wrk"

    def millions(name: str) -> float:
        if name == wrk:
            return million_requests(load.wrk(rig, origin.port, SMALL_REPLY, connections, rig.seconds, rig.proxy_core))
        return load.built_in(rig, origin.port, SMALL_REPLY, {"users": connections}, rig.seconds) / 1e6

    def error(_name: str) -> float:
        answered = load.built_in(rig, origin.port, SMALL_REPLY, {"rate": f"{rate}/s"}, rig.seconds)
        return 100 * (answered / rig.seconds / rate - 1)

    samples = measure.interleave(rig, [TARPIT, wrk], lambda name: measure.tool_cpu(partial(millions, name)))
    yield Figure(f"{CPU_PER_REQUEST}, start-up included", samples, {wrk: 1.5})
    samples = measure.interleave(rig, [TARPIT], error)
    within = Bound("within 1", lambda error: abs(error) <= 1)
    yield Figure(f"Answers at {rate:,} requests/s: error, %", samples, bound=within, style="+.2f")


def long_run(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """An experiment's memory as 64 users call a stand-in, which calls the origin through a guard and a rare delay."""
    early, late = 100_000, 500_000
    proxy = {
        "listen": 0,
        "upstream": f"{HOST}:{origin.port}",
        "rules": [{"every": 100, "delay": "1ms"}],
        "guards": [{"timeout": "10s"}],
    }
    experiment = {
        "proxies": {"origin": proxy},
        "services": {"front": {"routes": {"/": [{"call": f"origin{SMALL_REPLY}"}]}}},
        "load": {"bench": {"to": "front/", "users": 64}},
        "phases": [{"name": "steady", "for": "10m"}],
        "abort_if": [{"failed": "> 0"}],
    }

    def once(_name: str) -> tuple[int, int]:
        file, admin = rig.write(".json", json.dumps(experiment)), rig.free_port()
        with rig.spawn([rig.tarpit, "experiment", file, "--threads", 1, "--admin", admin], rig.proxy_core) as process:
            process.wait_for_port(admin)

            def resident_kib_after(count: int) -> int:
                ended = partial(servers.metric, admin, "/metrics", "tarpit_load_requests_total")
                process.wait_until(f"end {count} requests", lambda: ended() >= count, seconds=240)
                return process.resident_kib()

            return resident_kib_after(early), resident_kib_after(late)

    samples = measure.interleave(rig, [TARPIT], once)
    yield Figure(f"Resident MiB after {early:,} requests", measure.each(samples, lambda s: s[0] / KIB))
    yield Figure(f"Resident MiB after {late:,} requests", measure.each(samples, lambda s: s[1] / KIB))
    # Keeping so much as one 32-bit number for each request would miss this.
    flat = Bound("under 4", lambda size: size < 4)
    growth = measure.each(samples, lambda s: (s[1] - s[0]) * KIB / (late - early))
    yield Figure("Bytes added per request between them", growth, bound=flat, style="+.2f")


def control(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """From sending a change to the API until a probe's reply shows it, with 15,000 requests hung.

    Removing their rule sends them all to the origin at once. Those for which no descriptor is left get a 502.
    """
    free_path = origin.reply_of(100)
    stuck = {"name": "stuck", "match": {"path": "/api/**"}, "hang": "request"}
    added = {"match": {"path": free_path}, "respond": 503}

    def once(proxy: Proxy) -> tuple[tuple[float, float], tuple[float, float]]:
        with load.connect(proxy.port, 1) as (connection,):

            def answered_and_seen_ms(change: Callable[[], None], path: str, status: int) -> tuple[float, float]:
                start = time.perf_counter()
                change()
                answered = time.perf_counter()
                # A change is in force when its answer arrives, so the first probe has to show it.
                load.probe(connection, path, status)
                return (answered - start) * 1000, (time.perf_counter() - start) * 1000

            # This dials the probe's upstream connection, while there are descriptors for it.
            load.probe(connection, free_path, 200)
            with _hung_requests(proxy):
                adding = answered_and_seen_ms(partial(proxy.put_rule, "added", added), free_path, 503)
                return adding, answered_and_seen_ms(partial(proxy.remove_rule, "stuck"), SMALL_REPLY, 200)

    samples = measure.fresh(rig, Setup(origin, rules=[stuck]), [], once)
    yield Figure("Adding a rule: answered, ms", measure.each(samples, lambda s: s[0][0]))
    yield Figure("Adding a rule: seen, ms", measure.each(samples, lambda s: s[0][1]), bound=PROMPT)
    yield Figure("Removing the hang: answered, ms", measure.each(samples, lambda s: s[1][0]))
    yield Figure("Removing the hang: seen, ms", measure.each(samples, lambda s: s[1][1]), bound=PROMPT)


def idle(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """A sidecar with one proxy, no rules and no traffic. CPU counts from a second after it is ready."""

    def once(_name: str) -> tuple[float, float, float]:
        port, start = rig.free_port(), time.perf_counter()
        with servers.spawn_tarpit(rig, Setup(origin), port) as proxy:
            proxy.process.wait_until("become ready", proxy.is_ready, pause=0.001)
            ready_ms = (time.perf_counter() - start) * 1000
            time.sleep(measure.WARM_UP_SECONDS)
            before = proxy.process.cpu_seconds()
            time.sleep(rig.seconds)
            share = 100 * (proxy.process.cpu_seconds() - before) / rig.seconds
            return proxy.process.resident_kib() / KIB, share, ready_ms

    samples = measure.interleave(rig, [TARPIT], once)
    yield Figure("Resident MiB", measure.each(samples, lambda s: s[0]), bound=Bound("under 10", lambda mib: mib < 10))
    # What top would show as 0.0.
    unmeasurable = Bound("under 0.05", lambda share: share < 0.05)
    yield Figure("CPU, % of a core", measure.each(samples, lambda s: s[1]), bound=unmeasurable, style=".3f")
    yield Figure("From start until `/readyz` answers 200, ms", measure.each(samples, lambda s: s[2]), bound=PROMPT)


CASES = [http, tcp, bulk, delay, crowd, hung, h2, tls, throttle, hung_h2, rules, guard, load_, long_run, control, idle]

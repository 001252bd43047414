"""The spool, on the disk that holds the temporary folder."""

import os
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

import load
import measure
import servers
from rig import Failure, Rig
from servers import SMALL_REPLY, TARPIT, Json, Origin, Proxy, Setup
from tables import Bound, Figure

MESSAGE = load.post_of(200)
HOLD: Json = {"name": "hold", "match": {"method": "POST"}, "hang": "request"}


@contextmanager
def _spool(rig: Rig, origin: Origin, *rules: Json) -> Iterator[Setup]:
    folder = rig.folder / "spool"
    try:
        yield Setup(origin, rules=rules, guards=[{"match": {"method": "POST"}, "spool": {"dir": str(folder)}}])
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _depth(proxy: Proxy) -> int:
    return servers.metric(proxy.admin, "/metrics", "tarpit_spool_depth")


def _syncs_per_second(rig: Rig) -> float:
    with rig.write(".sync").open("wb", buffering=0) as file:
        start = time.perf_counter()
        for _ in range(500):
            os.pwrite(file.fileno(), bytes(4096), 0)
            os.fsync(file.fileno())
        return 500 / (time.perf_counter() - start)


def spool(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """200-byte POSTs into a spool. One sender gets one commit for each message."""
    alone, delivering, disk = "tarpit with 1 sender", "tarpit, delivering too", "bare fsync"

    def rate(name: str) -> float:
        if name == disk:
            return _syncs_per_second(rig)
        rules = [] if name == delivering else [HOLD]
        with _spool(rig, origin, *rules) as setup, servers.start_proxy(rig, TARPIT, setup) as proxy:
            work = load.wrk(rig, proxy.port, "/", 1 if name == alone else 64, rig.seconds, script=MESSAGE)
            if rules and _depth(proxy) < work.requests:
                raise Failure("fewer messages are stored than were acknowledged")
            return work.requests / work.seconds

    samples = measure.interleave(rig, [TARPIT, delivering, alone, disk], rate)
    enough = min(10_000, 10 * max(samples[alone]))
    bound = Bound("10,000, or 10x one sender's", lambda rate: rate >= enough)
    yield Figure("64 senders: messages/s", samples, bound=bound, style=",.0f")

    def bystander(name: str) -> float:
        with _spool(rig, origin, HOLD) as setup, servers.start_proxy(rig, TARPIT, setup) as proxy:
            script = rig.write(".lua", MESSAGE if name == TARPIT else "")
            senders = ["wrk", "-t1", "-c4", "-d1h", "-s", script, f"http://127.0.0.1:{proxy.port}/"]
            with rig.spawn(senders, rig.load_core):
                calls = sorted(load.latencies_ms(proxy.port, SMALL_REPLY, rig.seconds))
            return calls[len(calls) * 99 // 100]

    samples = measure.interleave(rig, [TARPIT, "tarpit, with the 4 not spooled"], bystander)
    yield Figure("p99 of other calls beside 4 senders, ms", samples, style=".2f")


def backlog(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """A million 200-byte messages wait. tarpit is killed and started again, and then delivers them. One round."""
    with _spool(rig, origin, HOLD) as setup:
        with servers.start_proxy(rig, TARPIT, setup) as proxy:
            while _depth(proxy) < 1_000_000:
                load.wrk(rig, proxy.port, "/", 256, 2, script=MESSAGE)
            stored, filled = _depth(proxy), proxy.process.resident_kib()
            proxy.process.child.send_signal(signal.SIGKILL)
        size = sum(file.stat().st_size for file in (rig.folder / "spool").iterdir())
        start = time.perf_counter()
        with servers.spawn_tarpit(rig, setup, rig.free_port()) as proxy:
            proxy.process.wait_until("become ready", proxy.is_ready, pause=0.001)
            restart = time.perf_counter() - start
            if _depth(proxy) < stored:
                raise Failure("messages were lost")
            proxy.remove_rule("hold")
            start = time.perf_counter()
            time.sleep(10)
            rate = (stored - _depth(proxy)) / (time.perf_counter() - start)
            resident = max(filled, proxy.process.resident_kib()) / 1024
    yield Figure("Most resident MiB", {TARPIT: [resident]}, bound=Bound("under 100", lambda mib: mib < 100))
    yield Figure("Restart until ready, s", {TARPIT: [restart]}, bound=Bound("at most 2", lambda s: s <= 2), style=".3f")
    yield Figure("Bytes on disk for each", {TARPIT: [size / stored]}, style=",.0f")
    yield Figure("Delivered per second", {TARPIT: [rate]}, style=",.0f")


CASES = [spool, backlog]

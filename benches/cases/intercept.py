"""What interception costs a program."""

import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import measure
from rig import HOST, Failure, Rig
from servers import TARPIT, Origin
from tables import Bound, Figure

ALONE = "alone"
CONFIGURED = "a configured proxy"
CONNECTS = Path(__file__).resolve().parent.parent / "connects.py"


def _run(rig: Rig, flags: Sequence[object] | None, command: Sequence[object], *cores: int) -> tuple[str, float]:
    """Returns the command's output and tarpit's own CPU seconds. With `flags` of None, the command runs alone."""
    around = [] if flags is None else [rig.tarpit, "run", "--admin", "off", "--threads", 1, *flags, "--"]
    then_wait = ["sh", "-c", '"$@"; echo ended $?; exec sleep 600', "sh"]
    with rig.spawn([*around, *then_wait, *command], *cores) as process:
        process.wait_until("end", lambda: "ended" in process.output(), rig.seconds + 60)
        if "ended 0" not in process.output():
            raise process.failure("failed")
        return process.output(), time.clock_gettime(~process.child.pid << 3 | 2)


def _way_to(rig: Rig, origin: Origin, name: str) -> tuple[Sequence[object] | None, int]:
    """tarpit's flags, and the port to call."""
    if name == CONFIGURED:
        port = rig.free_port()
        return ["--listen", port, "--upstream", origin.port], port
    return ["--intercept", "all"] if name == TARPIT else None, origin.port


def _number(pattern: str, text: str) -> float:
    if not (found := re.search(pattern, text)):
        raise Failure(f"no match for {pattern} in\n{text}")
    return float(found[1])


def _added_to_connect(rig: Rig, origin: Origin, title: str, pattern: str, limit: int, *words: str) -> Figure:
    def once(name: str) -> float:
        flags = ["--intercept", pattern] if name == TARPIT else None
        command = [sys.executable, CONNECTS, origin.port, *words]
        return _number(r"median (\S+)", _run(rig, flags, command, rig.proxy_core, rig.load_core)[0])

    samples = measure.interleave(rig, [TARPIT, ALONE], once)
    added = [ours - alone for ours, alone in zip(samples[TARPIT], samples[ALONE], strict=True)]
    return Figure(title, {TARPIT: added}, bound=Bound(f"at most {limit}", lambda value: value <= limit))


def intercept(rig: Rig, origin: Origin) -> Iterator[Figure]:
    """A command under `--intercept`, beside the same command alone. Only the CPU per request is pinned."""
    yield _added_to_connect(rig, origin, "µs added to a connect", "all", 60)
    yield _added_to_connect(rig, origin, "µs added to one that no pattern matches", ":1", 30)
    yield _added_to_connect(rig, origin, "µs added while 8 threads wait for a full queue", "all", 60, "full")

    def cpu_per_request(name: str) -> float:
        flags, port = _way_to(rig, origin, name)
        wrk = ["taskset", "-c", rig.load_core, "wrk", "-t1", "-c64", f"-d{rig.seconds}s", f"http://{HOST}:{port}/"]
        output, seconds = _run(rig, flags, wrk, rig.proxy_core)
        return seconds * 1e6 / _number(r"(\d+) requests in", output)

    yield Figure("CPU µs per request", measure.interleave(rig, [TARPIT, CONFIGURED], cpu_per_request), {CONFIGURED: 1})

    def connects_per_second(name: str) -> float:
        flags, port = _way_to(rig, origin, name)
        wrk = ["wrk", "-t16", "-c64", f"-d{rig.seconds}s", "-H", "Connection: close", f"http://{HOST}:{port}/"]
        output, _ = _run(rig, flags, wrk, rig.proxy_core, rig.load_core)
        if "errors" in output or "Non-2xx" in output:
            raise Failure(f"some connects failed\n{output}")
        return _number(r"Requests/sec: +(\S+)", output)

    samples = measure.interleave(rig, [TARPIT, CONFIGURED, ALONE], connects_per_second)
    bound = Bound("at least 10,000", lambda value: value >= 10_000)
    yield Figure("Connects a second from 16 threads, each with a request", samples, bound=bound, style=",.0f")

    def start_ms(_: str) -> float:
        def until_started(flags: Sequence[object] | None) -> float:
            began = time.time_ns()
            output, _ = _run(rig, flags, ["date", "+started %s%N"], rig.proxy_core, rig.load_core)
            return (_number(r"started (\d+)", output) - began) / 1e6

        return until_started(["--intercept", "all"]) - until_started(None)

    samples = measure.interleave(rig, [TARPIT], start_ms)
    yield Figure("ms added to the command's start", samples, bound=Bound("under 20", lambda value: value < 20))


CASES = [intercept]

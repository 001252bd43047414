"""Takes the same measurement of several proxies, in interleaved rounds."""

import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from load import Work
from rig import Failure, Rig, find
from servers import OPTIONAL, TARPIT, Proxy, Setup, start_proxy

T = TypeVar("T")

WARM_UP_SECONDS = 1


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warm(rig: Rig, setup: Setup, peers: Sequence[str], measure: Callable[[Proxy, int], T]) -> dict[str, list[T]]:
    """Measures proxies that run through all rounds, after a warm-up. `measure` is told how many seconds to take."""
    return _warm(rig, {name: (name, setup) for name in _contenders(peers)}, measure)


def fresh(rig: Rig, setup: Setup, peers: Sequence[str], measure: Callable[[Proxy], T]) -> dict[str, list[T]]:
    """Measures a new process in each round, for figures that an earlier round would distort, such as memory."""

    def once(name: str) -> T:
        with start_proxy(rig, name, setup) as proxy:
            return measure(proxy)

    return interleave(rig, _contenders(peers), once)


def cpu(
    rig: Rig, setup: Setup, peers: Sequence[str], send: Callable[[int, int], Work], units: Callable[[Work], float]
) -> dict[str, list[float]]:
    """The proxy's own CPU seconds for each unit of the work that `send(port, seconds)` gets done."""
    return warm(rig, setup, peers, partial(_cpu, send, units))


def cpu_of_setups(
    rig: Rig, setups: Mapping[str, Setup], send: Callable[[int, int], Work], units: Callable[[Work], float]
) -> dict[str, list[float]]:
    """Like `cpu`, with a tarpit for each setup in place of peers."""
    return _warm(rig, {name: (TARPIT, setup) for name, setup in setups.items()}, partial(_cpu, send, units))


def tool_cpu(run: Callable[[], float]) -> float:
    """The CPU seconds of the tools that `run` starts and waits for, for each unit of work that it returns."""

    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    units = run()
    return (used() - before) / units


def each(samples: Mapping[str, Sequence[T]], value: Callable[[T], float]) -> dict[str, list[float]]:
    return {name: [value(sample) for sample in rounds] for name, rounds in samples.items()}


def interleave(rig: Rig, names: list[str], measure: Callable[[str], T]) -> dict[str, list[T]]:
    samples: dict[str, list[T]] = {name: [] for name in names}
    for number in range(rig.rounds):
        # Rotated, so that no proxy always goes first.
        first = number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(_step(f"round {number + 1} of {rig.rounds}", name, measure))
    return samples


def _contenders(peers: Sequence[str]) -> list[str]:
    return [TARPIT, *(peer for peer in peers if peer not in OPTIONAL or find(OPTIONAL[peer]))]


def _warm(rig: Rig, entries: Mapping[str, tuple[str, Setup]], measure: Callable[[Proxy, int], T]) -> dict[str, list[T]]:
    with ExitStack() as stack:
        proxies = {name: stack.enter_context(start_proxy(rig, *entry)) for name, entry in entries.items()}

        def once(seconds: int, name: str) -> T:
            return measure(proxies[name], seconds)

        for name in proxies:
            _step("warm-up", name, partial(once, WARM_UP_SECONDS))
        return interleave(rig, list(proxies), partial(once, rig.seconds))


def _cpu(send: Callable[[int, int], Work], units: Callable[[Work], float], proxy: Proxy, seconds: int) -> float:
    before = proxy.process.cpu_seconds()
    work = send(proxy.port, seconds)
    return (proxy.process.cpu_seconds() - before) / units(work)


def _step(stage: str, name: str, measure: Callable[[str], T]) -> T:
    progress(f"  {stage}: {name}")
    try:
        return measure(name)
    except (Failure, OSError) as error:
        raise Failure(f"{name}, {stage}: {error}") from error

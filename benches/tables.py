"""Figures, their targets, and the Markdown table that shows both."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from servers import TARPIT


@dataclass(frozen=True)
class Bound:
    """A target for tarpit's own value."""

    text: str
    holds: Callable[[float], bool]


@dataclass(frozen=True)
class Figure:
    title: str
    # One value for each round, by proxy.
    samples: Mapping[str, Sequence[float]]
    # The most that tarpit's value may be, as a multiple of each peer's.
    ratios: Mapping[str, float] = field(default_factory=dict)
    bound: Bound | None = None
    style: str = ",.1f"
    summary: Callable[[Sequence[float]], float] = statistics.median


def table(figures: Sequence[Figure]) -> str:
    head = ["Figure", "Proxy", "Value", "Range of rounds", "tarpit / peer", "Target", "Result"]
    rule = ["---", "---", "--:", "--:", "--:", "---", "---"]
    rows = [head, rule, *(row for figure in figures for row in _rows(figure))]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _rows(figure: Figure) -> Iterator[list[str]]:
    ours = figure.summary(figure.samples[TARPIT])
    for name in dict.fromkeys([*figure.samples, *figure.ratios]):
        limit = figure.ratios.get(name)
        target = "" if limit is None else f"at most {limit:g}x"
        if name not in figure.samples:
            yield ["", name, "not installed", "", "", target, "not measured"]
            continue
        samples = figure.samples[name]
        value = figure.summary(samples)
        shown = [f"{value:{figure.style}}", f"{min(samples):{figure.style}} to {max(samples):{figure.style}}"]
        if name != TARPIT:
            ratio = f"{ours / value:.3f}x" if value > 0 else ""
            yield ["", name, *shown, ratio, target, "" if limit is None else _verdict(ours <= limit * value)]
        elif figure.bound:
            yield [figure.title, name, *shown, "", figure.bound.text, _verdict(figure.bound.holds(ours))]
        else:
            yield [figure.title, name, *shown, "", "", ""]


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"

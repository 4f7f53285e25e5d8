"""Many speedups as one figure: their geometric mean, with the best and the worst case."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any, NamedTuple

from ..results import Interval
from .runs import CaseResult, Run

_EAGER = "eager"
ALL_MODES = "all modes"


class Speedup(NamedTuple):
    value: float
    interval: Interval
    case: CaseResult


class Kind(NamedTuple):
    """What speedups must share to be averaged."""

    device: str
    compile: str
    #: A key of a comparison, or "" for compiled calls over their own eager runs.
    implementation: str
    #: The comparison's first key, or "eager".
    over: str
    mode: str


@dataclass(frozen=True)
class Summary:
    kind: Kind
    speedups: Sequence[Speedup]

    @property
    def mean(self) -> float:
        return geometric_mean(each.value for each in self.speedups)

    @property
    def interval(self) -> Interval:
        """The cases share a process and a machine, so their errors are not taken to cancel out."""
        lows, highs = zip(*(each.interval for each in self.speedups), strict=True)
        return geometric_mean(lows), geometric_mean(highs)

    @property
    def best(self) -> Speedup:
        return max(self.speedups, key=lambda each: each.value)

    @property
    def worst(self) -> Speedup:
        return min(self.speedups, key=lambda each: each.value)

    @property
    def label(self) -> str:
        device, compiler, implementation, over, mode = self.kind
        if implementation:
            return f"{implementation} over {over} ({device}, {mode}, {compiler})"
        return f"{compiler} over {over} ({device}, {mode})"

    def record(self) -> dict[str, Any]:
        ends = {"best": self.best, "worst": self.worst}
        return {
            **self.kind._asdict(),
            "implementation": self.kind.implementation or None,
            "mode": None if self.kind.mode == ALL_MODES else self.kind.mode,
            "cases": len(self.speedups),
            "geometric_mean": self.mean,
            "interval": self.interval,
            **{name: {"id": each.case.id, "speedup": each.value} for name, each in ends.items()},
        }


def _speedups(run: Run) -> Iterator[tuple[Kind, Speedup]]:
    firsts: dict[str, str] = {}  # By test. A comparison's rows are in the order of its keys.
    for case in run.cases:
        device, mode, compiler = case.axes
        key = case.key or case.id.rpartition("::")[2]
        test = case.id.removesuffix(key)
        for name in ("speedup", "eager_speedup"):
            value, interval = case.figures.get(name), case.intervals.get(name)
            if not (value and interval and interval[0] > 0):
                continue
            if name == "eager_speedup" or case.over_eager:
                yield Kind(device, compiler, "", _EAGER, mode), Speedup(value, interval, case)
            elif firsts.setdefault(test, key) != key:
                yield Kind(device, compiler, key, firsts[test], mode), Speedup(value, interval, case)


def of(run: Run) -> list[Summary]:
    """Return a summary for each kind of speedup, and after those that differ only in mode, one of them all."""
    groups: dict[Kind, dict[Kind, list[Speedup]]] = defaultdict(lambda: defaultdict(list))
    for kind, speedup in _speedups(run):
        groups[kind._replace(mode=ALL_MODES)][kind].append(speedup)
    summaries = []
    for whole, modes in groups.items():
        summaries += [Summary(kind, speedups) for kind, speedups in modes.items()]
        if len(modes) > 1:
            summaries.append(Summary(whole, [each for speedups in modes.values() for each in speedups]))
    return summaries

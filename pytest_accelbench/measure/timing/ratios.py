"""One time over another, from samples taken in turn so that the machine's drift cancels out. It needs no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from ..._util.stats import median_interval
from ...results import Interval
from .sampling import Coordination, SamplingConfig, Timed, flags_of, sample

__tracebackhide__ = True


@dataclass(frozen=True)
class Yardstick:
    """Work that a call is timed against, and that gets no row."""

    time: Callable[[int], float]


class Ratio(NamedTuple):
    value: float
    interval: Interval


def _by_round(theirs: Sequence[float], ours: Sequence[float]) -> list[float]:
    return [one / other for one, other in zip(theirs, ours, strict=False) if other]


def ratio_of(theirs: Sequence[float], ours: Sequence[float], confidence: float) -> Ratio:
    """Return the median, over the rounds, of their time divided by ours."""
    ratios = _by_round(theirs, ours)
    return Ratio(median(ratios), median_interval(ratios, confidence))


def in_turn(theirs: Timed, ours: Timed, sampling: SamplingConfig, coordination: Coordination) -> tuple[Ratio, float]:
    """Sample until the ratio is known well enough. Return it, and their median time."""

    def is_settled(series: Sequence[list[float]]) -> bool:
        ratios = _by_round(*series)
        return bool(ratios) and "unsettled" not in flags_of(ratios, sampling)

    first, second = sample([theirs, ours], sampling, coordination, is_settled=is_settled)
    return ratio_of(first.samples, second.samples, sampling.confidence), median(first.samples)

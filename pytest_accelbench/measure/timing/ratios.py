"""The ratio of two times, from interleaved samples so that drift in the machine's speed cancels. It needs no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from ..._util.stats import median_interval
from ...results import Interval
from .sampling import Coordination, SamplingConfig, Series, Timed, flags_of, sample

__tracebackhide__ = True


@dataclass(frozen=True)
class Yardstick:
    """Work that a call is timed against, and that gets no row."""

    time: Callable[[int], float]


class Ratio(NamedTuple):
    value: float
    interval: Interval


def _by_round(other: Sequence[float], own: Sequence[float]) -> list[float]:
    return [above / below for above, below in zip(other, own, strict=False) if below]


def ratio_of(other: Sequence[float], own: Sequence[float], confidence: float) -> Ratio:
    """Return the median, over the rounds, of the other time divided by the call's own."""
    ratios = _by_round(other, own)
    return Ratio(median(ratios), median_interval(ratios, confidence))


def interleaved(other: Timed, own: Timed, sampling: SamplingConfig, coordination: Coordination) -> tuple[Ratio, float]:
    """Interleave the two until their ratio is known well enough. Return it, and the median time of `other`."""

    def is_settled(series: Series) -> bool:
        ratios = _by_round(*series)
        return bool(ratios) and "unsettled" not in flags_of(ratios, sampling)

    first, second = sample([other, own], sampling, coordination, is_settled=is_settled)
    return ratio_of(first.samples, second.samples, sampling.confidence), median(first.samples)

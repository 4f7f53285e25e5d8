"""What one pair found of a case's time, and which of a case's pairs to trust."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..case import Processes
from ..sampler import Sampled
from ..stats.model import Replicate, paired, reach_of_another, unpaired

# The chance, on each side, that a fresh pair lies outside the forks' range although it runs the same code.
_FALSE_DOUBT = 0.025


@dataclass(frozen=True)
class TimedPair:
    median: Replicate
    #: Only a pair that made an unbroken run has one.
    mean: Replicate | None
    base: Sampled
    #: On either side, too few slices were uncontended.
    is_contended: bool
    is_fork: bool

    @classmethod
    def of(cls, base: Sampled, head: Sampled, processes: Processes, server: int) -> "TimedPair":
        median = (unpaired if processes is Processes.ALTERNATING else paired)(base.slices, head.slices, server)
        mean = Replicate(math.log(head.mean / base.mean), server) if base.mean and head.mean else None
        return cls(median, mean, base, base.is_contended or head.is_contended, processes < Processes.FRESH)


def uncontended(pairs: Sequence[TimedPair]) -> Sequence[TimedPair]:
    """Leave out the contended pairs, unless most are. A side with more threads than cores always waits."""
    kept = [each for each in pairs if not each.is_contended]
    return kept if 4 * len(kept) >= len(pairs) else pairs


def forks_disagree(pairs: Sequence[TimedPair], threshold: float) -> bool:
    """Tell whether every fresh pair lies outside the forks' range. Code may take another path in a forked process."""
    forks, fresh = [each for each in pairs if each.is_fork], [each for each in pairs if not each.is_fork]
    if not (forks and fresh):
        return False
    low, high = reach_of_another([each.median for each in uncontended(forks)], _FALSE_DOUBT)
    centre, margin = (low + high) / 2, max((high - low) / 2, math.log1p(threshold))
    # The machine's speed drifts between pairs, so only a gross difference in the time itself counts.
    fastest, slowest = min(each.base.median for each in forks) / 2, max(each.base.median for each in forks) * 2
    return not any(
        abs(each.median.centre - centre) <= margin and fastest <= each.base.median <= slowest for each in fresh
    )

"""The evidence on a case's time: its median, and its mean, which shows a cost on a minority of calls."""

import math
from dataclasses import dataclass
from statistics import median

from ..._util.units import counted
from ...results import Interval, Verdict
from ..case import Outcome
from ..sampler import Effort, Sampled
from ..stats.model import Replicate, fit_times, paired, unpaired
from ..stats.sequential import FALSE_RED, Decision, Rule, decide
from ..trace import log
from .assessment import MOST_PAIRS, Assessment

TIME, MEAN_TIME = "time", "mean time"
# The mean is far noisier than the median. Its threshold is this many times as high, and it has this share of the
# chance of a false red.
_MEAN_THRESHOLDS, _MEAN_SHARE = 3, 0.2
# The seconds that a pair spends timing a case: in a hurry, usually, and at most.
_SHORT_VISIT, _USUAL_VISIT, _LONG_VISIT = 0.04, 0.2, 2.0
# Where time allows, a visit has room for this many calls, over both sides. Fewer are not worth starting a pair for.
_CALLS_A_VISIT = 64
# A visit ends early once its slices give the change to within this share of the threshold.
_PRECISION = 0.2


@dataclass(frozen=True)
class _Pair:
    median: Replicate
    mean: Replicate
    base: Sampled
    #: On either side, too few slices were uncontended.
    is_contended: bool


class TimeEvidence:
    """A case's pairs, each as the log of the head's time over the base's, and the latest decision on them."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._pairs: list[_Pair] = []
        #: The pairs that count.
        self._kept: list[_Pair] = []
        self._decision: Decision | None = None
        #: Which time the decision is about.
        self.figure = TIME
        self.assessment: Assessment | None = None

    def add(self, base: Sampled, head: Sampled, server: int, cases: int, *, alternating: bool) -> None:
        by_median = (unpaired if alternating else paired)(base.slices, head.slices, server)
        by_mean = Replicate(math.log(head.mean / base.mean), server)
        self._pairs.append(_Pair(by_median, by_mean, base, base.is_contended or head.is_contended))
        uncontended = [each for each in self._pairs if not each.is_contended]
        # A side that has more threads than cores always waits, and that is then part of its time.
        self._kept = uncontended if 4 * len(uncontended) >= len(self._pairs) else self._pairs
        of_median = self._decide(self.medians, self._threshold, cases / (1 - _MEAN_SHARE))
        of_mean = self._hidden_by_median(of_median, cases)
        log.debug(
            "pair %s%s; median %s; mean %s",
            by_median,
            " (contended)" * self._pairs[-1].is_contended,
            of_median,
            of_mean,
        )
        self._decision, self.figure = (of_mean, MEAN_TIME) if of_mean else (of_median, TIME)
        reason = self._reason(self._decision, math.expm1(of_median.estimate))
        self.assessment = Assessment(
            self._decision.verdict, reason, self._outcomes(self._decision), pairs=len(self._kept)
        )

    @staticmethod
    def _decide(replicates: list[Replicate], threshold: float, shared_by: float) -> Decision:
        rule = Rule(math.log1p(threshold), FALSE_RED / shared_by)
        return decide(replicates, fit_times(replicates), rule)

    def _hidden_by_median(self, of_median: Decision, cases: int) -> Decision | None:
        """Return the decision on the mean if that shows, or may yet show, a regression that the median does not."""
        means, threshold = [each.mean for each in self._kept], _MEAN_THRESHOLDS * self._threshold
        if of_median.verdict is Verdict.REGRESSED or max(each.centre for each in means) < math.log1p(threshold):
            return None
        of_mean = self._decide(means, threshold, cases / _MEAN_SHARE)
        mean_change, median_change = math.expm1(of_mean.estimate), math.expm1(of_median.estimate)
        every_call_is_slower = median_change >= max(self._threshold, mean_change / 2)
        return None if mean_change < threshold or every_call_is_slower else of_mean

    def _outcomes(self, decision: Decision) -> frozenset[Outcome]:
        if decision.is_final:
            return frozenset()
        applies = {
            Outcome.UNDECIDED: True,
            Outcome.PAST_THRESHOLD: self.is_slower and len(self._pairs) < MOST_PAIRS,
            Outcome.SERVERS_SPENT: decision.needs_servers,
        }
        return frozenset(outcome for outcome in applies if applies[outcome])

    def _reason(self, decision: Decision, median_change: float) -> str:
        change, percent = math.expm1(decision.estimate), f"{100 * self._threshold:.3g}%"
        match decision.verdict:
            case Verdict.REGRESSED if self.figure == MEAN_TIME:
                both = f"the mean is {change:+.0%} and the median {median_change:+.0%}"
                return f"some calls, or the host's launches, are slower: {both}"
            case Verdict.REGRESSED:
                return f"sure to be slower, by about {change:.0%}; the threshold is {percent}"
            case Verdict.IMPROVED:
                return f"sure to be faster, by about {-change:.0%}"
            case Verdict.UNCHANGED:
                return f"sure to be less than {percent} slower"
        reason = f"--accel-gate-time ran out after {counted(len(self._kept), 'process pair')}"
        if contended := sum(each.is_contended for each in self._pairs):
            reason += f"; a side waited for a core in {contended} of all {len(self._pairs)} pairs"
        return reason

    def effort(self, share: float, overhead: float) -> Effort:
        """Return how the next pair should time the case.

        `share` is the seconds that the time limit allows, and `overhead` those that it cost to reach the benchmark.
        Pairs count equally, so their visits are kept alike.
        """
        seconds = min(max(share, _SHORT_VISIT), _USUAL_VISIT)
        calibration = self._kept[-1].base.calibration if self._kept else None
        if calibration:
            seconds = max(seconds, min(share, _CALLS_A_VISIT * calibration.seconds))
        in_a_row = not self._pairs or self.figure == MEAN_TIME
        return Effort(min(max(seconds, overhead), _LONG_VISIT), in_a_row, calibration, _PRECISION * self._threshold)

    @property
    def medians(self) -> list[Replicate]:
        return [each.median for each in self._kept]

    @property
    def changes(self) -> tuple[float, ...]:
        """The change that each pair found, in the figure that the decision is about."""
        return tuple(math.expm1((each.mean if self.figure == MEAN_TIME else each.median).centre) for each in self._kept)

    @property
    def change(self) -> float | None:
        """The head's time over the base's, minus one."""
        return math.expm1(self._decision.estimate) if self._decision else None

    @property
    def is_slower(self) -> bool:
        """The estimate is past the threshold."""
        return (self.change or 0) >= self._threshold

    @property
    def interval(self) -> Interval | None:
        if not (self._decision and self._decision.interval):
            return None
        low, high = self._decision.interval
        return math.expm1(low), math.expm1(min(high, 20))  # A saved file takes no larger number.

    @property
    def seconds(self) -> tuple[float, float] | None:
        """The base's time and the head's. Two separate medians would differ by the machine's drift."""
        if self.change is None:
            return None
        before = median(each.base.mean if self.figure == MEAN_TIME else each.base.median for each in self._kept)
        return before, before * (1 + self.change)

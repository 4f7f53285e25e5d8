"""The decision rule. It is pure: evidence in, verdict out.

The unit of evidence is a pair of fresh processes. Samples within one share the luck of where its code and memory
landed, so more of them would only make a wrong answer look sure.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from .._util.stats import student_quantile
from .._util.units import Growth, counted
from ..measure.figures import FIGURES, Gating
from ..measure.sampling import Facts
from ..results import Interval, Verdict

#: The chance that a suite of identical code turns red, over all its cases and all looks at them.
FALSE_RED = 0.01
#: The chance that the first look calls a case unchanged when it is exactly at its threshold. It falls with the root
#: of the look's number. Looks share most of their pairs, so sixty of them come to under 5%.
FIRST_FALSE_GREEN = 0.013
LEAST_PAIRS = 3
TIME, MEAN_TIME = "time", "mean time"
# The mean shows a cost on a minority of calls, but it is far noisier than the median. It has a threshold this many
# times as high, and this share of the chance of a false red.
_MEAN_THRESHOLDS, _MEAN_SHARE = 3, 0.2
_LEAST_GROWTH = 64 * 2**10


@dataclass(frozen=True)
class Limits:
    threshold: float
    memory: Growth | None = None

    def allowed_growth(self, size: float) -> float:
        if self.memory is None:
            return max(self.threshold * size, _LEAST_GROWTH)
        return self.memory.fraction * size + self.memory.size


@dataclass(frozen=True)
class Replicate:
    """What one pair of processes found: the log of head's time over base's."""

    centre: float
    #: The variance of `centre` that the pair's own allocations account for.
    variance: float

    @classmethod
    def of(cls, allocations: Sequence[float]) -> "Replicate":
        centre, error, _ = _trimmed(allocations, len(allocations) // 4)
        return cls(centre, error**2)


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    reason: str = ""
    #: Head's time over base's, minus one.
    change: float | None = None
    interval: Interval | None = None
    pairs: int = 0
    #: Which time `change` is of.
    figure: str = TIME


def _trimmed(values: Sequence[float], trim: int) -> tuple[float, float, int]:
    """Return a trimmed mean, its standard error and its degrees of freedom (Tukey and McLaughlin)."""
    kept = sorted(values)[trim : len(values) - trim]
    if len(kept) < 2:
        return kept[0], 0.0, 0
    winsorised = [kept[0]] * trim + kept + [kept[-1]] * trim
    mean = fmean(winsorised)
    error = math.sqrt(sum((each - mean) ** 2 for each in winsorised) / (len(kept) * (len(kept) - 1)))
    return fmean(kept), error, len(kept) - 1


def _interval(replicates: Sequence[Replicate], risk: float) -> tuple[float, float]:
    """Bound the true log ratio, with at most `risk` of being wrong on each side."""
    centres = [each.centre for each in replicates]
    variances = [each.variance for each in replicates]
    # The plain mean is sharpest on few pairs, and the trimmed one survives a wild pair. They share the risk.
    trims = {0, len(centres) // 5}
    bounds = []
    for trim in trims:
        centre, error, freedom = _trimmed(centres, trim)
        # A few pairs can agree by chance more closely than their own allocations did.
        least_error = math.sqrt(_trimmed(variances, trim)[0] / len(centres))
        margin = student_quantile(freedom, risk / len(trims)) * max(error, least_error)
        bounds.append((centre - margin, centre + margin))
    return max(low for low, _ in bounds), min(high for _, high in bounds)


def decide(replicates: Sequence[Replicate], threshold: float, cases: float) -> Decision:
    """Judge one of a suite's `cases` by its pairs so far. `inconclusive` asks for another pair."""
    pairs, percent = len(replicates), f"{100 * threshold:.3g}%"
    estimate = _trimmed([each.centre for each in replicates], pairs // 5)[0]
    out_of_time = f"--accel-gate-time ran out after {counted(pairs, 'process pair')}"
    if pairs < LEAST_PAIRS:
        return Decision(Verdict.INCONCLUSIVE, out_of_time, math.expm1(estimate), pairs=pairs)

    look = pairs - LEAST_PAIRS + 1
    share = 1 / (look * (look + 1))  # Over any number of looks, these add up to less than 1.
    limit = math.log1p(threshold)
    low, high = _interval(replicates, FALSE_RED / cases * share)
    # The latest two pairs were started after the case had become a suspect.
    confirmed = all(each.centre > limit / 2 for each in replicates[-2:])
    if low > 0 and estimate >= limit and confirmed:
        verdict, reason = (
            Verdict.REGRESSED,
            f"sure to be slower, by about {math.expm1(estimate):.0%}; the threshold is {percent}",
        )
    else:
        low, high = _interval(replicates, FIRST_FALSE_GREEN / math.sqrt(look))
        if high < 0 and estimate <= -limit:
            verdict, reason = Verdict.IMPROVED, f"sure to be faster, by about {-math.expm1(estimate):.0%}"
        elif max(high, estimate) < limit:
            verdict, reason = Verdict.UNCHANGED, f"sure to be less than {percent} slower"
        else:
            verdict, reason = Verdict.INCONCLUSIVE, out_of_time
    interval = math.expm1(min(low, estimate)), math.expm1(min(max(high, estimate), 20))
    return Decision(verdict, reason, math.expm1(estimate), interval, pairs)


def decide_both(medians: Sequence[Replicate], means: Sequence[Replicate], threshold: float, cases: int) -> Decision:
    """Judge a case by its median time, unless its mean time shows, or may yet show, a regression that that hides."""
    by_median = decide(medians, threshold, cases / (1 - _MEAN_SHARE))
    by_mean = decide(means, _MEAN_THRESHOLDS * threshold, cases / _MEAN_SHARE)
    assert by_median.change is not None
    assert by_mean.change is not None
    if by_median.verdict is Verdict.REGRESSED or by_mean.change < _MEAN_THRESHOLDS * threshold:
        return by_median
    if by_median.change >= max(threshold, by_mean.change / 2):  # Every call is slower, which the median will show.
        return by_median
    if by_mean.verdict is Verdict.REGRESSED:
        both = f"the mean is {by_mean.change:+.0%} and the median {by_median.change:+.0%}"
        reason = f"some calls, or the host's launches, are slower: {both}"
        return dataclasses.replace(by_mean, reason=reason, figure=MEAN_TIME)
    return dataclasses.replace(by_mean, figure=MEAN_TIME)


@dataclass(frozen=True)
class Moved:
    """The figures other than time that differ between the sides, each as `name before -> after`."""

    #: Those that are a regression in themselves.
    worse: tuple[str, ...] = ()
    other: tuple[str, ...] = ()
    #: The first of the worse, as `name +change`.
    headline: str = ""


def moved_figures(base: Facts, head: Facts, limits: Limits) -> Moved:
    worse: list[str] = []
    other: list[str] = []
    headlines = []
    for figure in sorted(FIGURES, key=lambda figure: not figure.is_count):
        before, after = base.figures.get(figure.name), head.figures.get(figure.name)
        if before is None or after is None or before == after:
            continue
        loss = after - before if figure.better == "lower" else before - after
        allowed = limits.allowed_growth(before) if figure.gate is Gating.THRESHOLD else 0
        text = f"{figure.name} {figure.unit.show(before)} -> {figure.unit.show(after)}"
        if figure.gate is not Gating.EXPLAINS and loss > allowed:
            worse.append(text)
            headlines.append(f"{figure.name} {after / before - 1:+.1%}" if allowed and before else text)
        else:
            other.append(text)
    return Moved(tuple(worse), tuple(other), headlines[0] if headlines else "")

"""The decision rule. It is pure: evidence in, verdict out."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from ..._util.units import Growth, counted
from ...measure.figures import FIGURES, Gating
from ...measure.timing.sampling import CallInfo
from ...results import Interval, Loss, Verdict
from .model import Estimate, Noise, Replicate

#: The chance that a suite of identical code turns red, over all its cases and all looks at them. The same holds for
#: its having a case that is called improved.
FALSE_RED = 0.01
#: The chance that the first look calls a case unchanged when it is exactly at its threshold. It falls with the root
#: of the look's number. Looks share most of their pairs, so all of them come to under 5%.
FIRST_FALSE_GREEN = 0.015
LEAST_PAIRS = 3
TIME, MEAN_TIME = "time", "mean time"
# The mean shows a cost on a minority of calls, but it is far noisier than the median. It has a threshold this many
# times as high, and this share of the chance of a false red.
_MEAN_THRESHOLDS, _MEAN_SHARE = 3, 0.2
# A case that is surely not slower gets this many templates in which to prove that it is faster.
_TEMPLATES_TO_IMPROVE = 4
# One that seems over half its threshold slower needs this many before it is called unchanged.
_TEMPLATES_IF_CLOSE = 3
# Until many pairs say otherwise, they are taken to differ by this much. A case that seems to have moved may just be one
# of those whose pairs differ far more.
_LUCK, _LUCK_IF_MOVED = 0.03, 0.05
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
class Peers:
    """What the rest of the suite means for one case."""

    #: How many share the chance of a false red.
    cases: float
    noise: Noise = field(default_factory=Noise)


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
    #: No more pairs are wanted.
    is_final: bool = False
    #: More forks of the latest templates would add little.
    needs_template: bool = False


class _Bounds:
    """The plain mean is sharpest on few pairs, and the trimmed one survives a wild pair. They share the risk."""

    def __init__(self, replicates: Sequence[Replicate], noise: Noise, luck: float) -> None:
        self._estimates = [Estimate(replicates, noise, trim, luck=luck) for trim in sorted({0, len(replicates) // 5})]
        self.robust = self._estimates[-1]

    def at(self, risk: float) -> tuple[float, float]:
        """Bound the true log ratio, with at most `risk` of being wrong on each side."""
        margins = [(each.centre, each.margin(risk / len(self._estimates))) for each in self._estimates]
        low, high = max(centre - by for centre, by in margins), min(centre + by for centre, by in margins)
        return min(low, self.robust.centre), max(high, self.robust.centre)


def decide(replicates: Sequence[Replicate], threshold: float, peers: Peers) -> Decision:
    """Judge one of a suite's cases by its pairs so far."""
    bounds, pairs = _Bounds(replicates, peers.noise, _LUCK), len(replicates)
    estimate, limit, percent = bounds.robust.centre, math.log1p(threshold), f"{100 * threshold:.3g}%"
    change = math.expm1(estimate)
    latest = [each.centre for each in replicates if each.template == replicates[-1].template]
    templates = len({each.template for each in replicates})
    sure = -math.inf, math.inf
    if abs(estimate) >= limit:
        look = max(1, templates - 1)  # Over any number of looks, these shares of the risk add up to 1.
        sure = _Bounds(replicates, peers.noise, _LUCK_IF_MOVED).at(FALSE_RED / peers.cases / (look * (look + 1)))
    slower, faster = sure[0] > 0, sure[1] < 0
    # What one template's forks agree on can be that template's luck, so a later one must show it too.
    confirming = fmean(latest) if templates > 1 else 0.0
    is_spent = len(latest) * bounds.robust.template_variance >= 2 * bounds.robust.pair_variance
    open_ = Decision(
        Verdict.INCONCLUSIVE, f"--accel-gate-time ran out after {counted(pairs, 'process pair')}", change, pairs=pairs
    )
    if pairs < LEAST_PAIRS:
        return dataclasses.replace(
            open_, needs_template=pairs == LEAST_PAIRS - 1 and templates == 1 and (slower or faster)
        )

    def decided(verdict: Verdict, reason: str, within: tuple[float, float], *, is_final: bool = True) -> Decision:
        interval = math.expm1(within[0]), math.expm1(min(within[1], 20))
        wants_another = is_spent or (templates == 1 and (slower or faster))
        return Decision(verdict, reason, change, interval, pairs, is_final=is_final, needs_template=wants_another)

    if slower and confirming > limit / 2:
        return decided(Verdict.REGRESSED, f"sure to be slower, by about {change:.0%}; the threshold is {percent}", sure)
    if faster and confirming < -limit / 2:
        return decided(Verdict.IMPROVED, f"sure to be faster, by about {-change:.0%}", sure)
    likely = bounds.at(FIRST_FALSE_GREEN / math.sqrt(pairs - LEAST_PAIRS + 1))
    if likely[1] < limit and (estimate < limit / 2 or templates >= _TEMPLATES_IF_CLOSE):
        may_improve = likely[1] < 0 and estimate <= -limit and templates <= _TEMPLATES_TO_IMPROVE
        return decided(Verdict.UNCHANGED, f"sure to be less than {percent} slower", likely, is_final=not may_improve)
    return decided(open_.verdict, open_.reason, likely, is_final=False)


def decide_both(medians: Sequence[Replicate], means: Sequence[Replicate], threshold: float, peers: Peers) -> Decision:
    """Judge a case by its median time, unless its mean time shows, or may yet show, a regression that that hides."""
    by_median = decide(medians, threshold, Peers(peers.cases / (1 - _MEAN_SHARE), peers.noise))
    if max(each.centre for each in means) < math.log1p(_MEAN_THRESHOLDS * threshold):
        return by_median
    by_mean = decide(means, _MEAN_THRESHOLDS * threshold, Peers(peers.cases / _MEAN_SHARE))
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
    #: The worse, as numbers.
    losses: tuple[Loss, ...] = field(default=(), compare=False)


def moved_figures(base: CallInfo, head: CallInfo, limits: Limits) -> Moved:
    worse: list[str] = []
    other: list[str] = []
    headlines, losses = [], []
    for figure in sorted(FIGURES, key=lambda figure: not figure.is_count):
        before, after = base.figures.get(figure.name), head.figures.get(figure.name)
        if before is None or after is None or before == after:
            continue
        loss = after - before if figure.better == "lower" else before - after
        allowed = limits.allowed_growth(before) if figure.gate is Gating.THRESHOLD else 0
        text = f"{figure.name} {figure.unit.show(before)} -> {figure.unit.show(after)}"
        if figure.gate is not Gating.EXPLAINS and loss > allowed:
            worse.append(text)
            losses.append(Loss(figure.name, before, after))
            headlines.append(f"{figure.name} {after / before - 1:+.1%}" if allowed and before else text)
        else:
            other.append(text)
    return Moved(tuple(worse), tuple(other), headlines[0] if headlines else "", tuple(losses))

"""Find the steps and the creep in one series. It is pure: values in, shifts out.

ruptures proposes where the level changes. A proposal is a step only if the noise around it cannot explain it, it is
past the threshold, and a slope does not fit as well. What is left once the steps are taken out may be creep.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from ruptures import KernelCPD
from scipy.special import stdtrit

from ...results import Interval

Values = NDArray[np.float64]
#: Tells whether the move from one value to another is past the threshold, in either direction.
Matters = Callable[[float, float], bool]

#: A level must hold for this many commits. A shared runner is often slow for one job or two.
LEAST_RUN = 3
#: The chance of a false step in a flat series, and again of false creep.
RISK = 0.001
# Fits whose squared errors are within this many variances of each other cannot be told apart.
_AS_GOOD = 4.0
MAD_TO_DEVIATION = 1.4826
# In deviations: how far a value must be from its neighbours to be an outlier, and a step from the series' slope.
_OUTLIER, _JUMP = 3.5, 3.5
# How far the last value alone must be from the level before it, in deviations of so many values.
_LONE_JUMP, _RECENT = 5, 50


class Shift(NamedTuple):
    """A step, or creep. Places are indices into the series."""

    #: It happened after `good`, and by `bad`.
    good: int
    bad: int
    before: float
    after: float
    #: Of `after / before - 1`, with 95% confidence.
    interval: Interval | None = None
    #: The first place after a step. Creep has none.
    at: int | None = None


def noisy_shifts(values: Values, matters: Matters) -> list[Shift]:
    if len(values) < 2 * LEAST_RUN or values.min() == values.max():
        return []
    series = _Series(values)
    cuts = series.significant(series.proposals())
    noise, slope = series.noise(cuts), series.slope_within(cuts)
    is_sloped = series.is_sloped(cuts)
    steps, rest = [], series.y.copy()
    for start, cut, stop in zip([0, *cuts], cuts, [*cuts[1:], len(values)], strict=False):
        before, after = series.y[start:cut].mean(), series.y[cut:stop].mean()
        error = noise * math.sqrt(1 / (cut - start) + 1 / (stop - cut))
        # Some of the way from one level's middle to the next is the slope's.
        sloped, unsure = (each * (stop - start) / 2 for each in slope)
        is_jump = abs(after - before - sloped) > _JUMP * math.hypot(error, noise * unsure)
        step = series.shift(before, after, error)
        # On a slope, the step is from the end of one stretch to the start of the next.
        ends = before + slope[0] * (cut - start) / 2, after - slope[0] * (stop - cut) / 2
        on_slope = series.shift(*ends, math.hypot(error, noise * unsure))
        if is_sloped:
            step, (before, after) = on_slope, ends
        elif step.interval and on_slope.interval:  # Noise may hide a slope, so the interval allows for one.
            bounds = *step.interval, *on_slope.interval
            step = step._replace(interval=(min(bounds), max(bounds)))
        if is_jump and matters(step.before, step.after) and (span := series.span_of_step(start, cut, stop, noise)):
            steps.append(step._replace(good=span[0], bad=span[1], at=cut))
            rest[cut:] -= after - before
    small = [cut for cut in cuts if all(cut != step.at for step in steps)]
    return steps + [each for each in series.creep(rest, small, noise) if matters(each.before, each.after)]


def latest_jump(values: Values, matters: Matters) -> Shift | None:
    """Return the last value's move from the level before it, if noise does not explain it. It may be one slow job."""
    if len(values) < 2 * LEAST_RUN:
        return None
    settled, last = values[1 - LEAST_RUN - _RECENT : 1 - LEAST_RUN], len(values) - 1
    before, after = float(np.median(settled[-LEAST_RUN:])), float(values[last])
    if abs(after - before) > _LONE_JUMP * _deviation(settled) and matters(before, after):
        return Shift(last - LEAST_RUN + 1, last, before, after, at=last)
    return None


def exact_shifts(values: Values, matters: Matters) -> list[Shift]:
    """The same for a figure that repeats exactly, such as a count. One commit is enough to show its step."""
    kept = values.copy()
    for odd in np.flatnonzero((values[:-2] == values[2:]) & (values[1:-1] != values[2:])) + 1:
        kept[odd] = kept[odd - 1]  # One odd value between equal ones may come from a race, and is over in any case.
    steps, small = [], []
    for at in map(int, np.flatnonzero(np.diff(kept)) + 1):
        shift = Shift(at - 1, at, float(kept[at - 1]), float(kept[at]))
        if matters(shift.before, shift.after):
            steps.append(shift._replace(at=at))
        else:
            small.append(shift)
    if small:
        before = small[0].before
        after = before + sum(each.after - each.before for each in small)
        if matters(before, after):
            steps.append(Shift(small[0].good, small[-1].bad, before, after))
    return steps


class _Series:
    def __init__(self, values: Values) -> None:
        # Noise grows with a time, so times are compared by their logs. A figure of the user's may be zero or below.
        self._is_log = bool(values.min() > 0)
        y = np.log(values) if self._is_log else values
        self._floor = 1e-3 * float(np.ptp(y))
        self._deviation = max(_deviation(y), self._floor)
        local = _running_median(y)
        self.y: Values = np.where(np.abs(y - local) > _OUTLIER * self._deviation, local, y)
        self._floor = max(1e-3 * float(np.ptp(self.y)), 1e-9 * self._deviation)

    def proposals(self) -> list[int]:
        scaled = (self.y - self.y.mean()) / self._deviation
        finder = KernelCPD("linear", min_size=LEAST_RUN).fit(scaled.reshape(-1, 1))
        return [int(cut) for cut in finder.predict(pen=3 * math.log(len(scaled)))[:-1]]

    def noise(self, cuts: Sequence[int]) -> float:
        """Return the deviation around the levels between cuts."""
        return self._noise_of(self.y - _levels(self.y, cuts), len(cuts) + 1)

    def _noise_of(self, errors: Values, fitted: int) -> float:
        """Return the deviation of the errors, enlarged for their autocorrelation: a machine can be slow for days."""
        squares = float(errors @ errors)
        correlation = float(errors[1:] @ errors[:-1]) / squares if squares else 0
        correlation += fitted * (1 + 3 * correlation) / len(errors)  # Each fitted level biases the estimate down.
        correlation = min(max(correlation, 0), 0.9)
        inflation = (1 + correlation) / (1 - correlation)
        return max(math.sqrt(squares / (len(errors) - fitted) * inflation), self._floor)

    def significant(self, proposals: Sequence[int]) -> list[int]:
        """Drop the weakest cut until each passes a t-test, corrected for the places that it could have been at."""
        cuts, count = list(proposals), len(self.y)
        while cuts:
            edges = np.array([0, *cuts, count])
            sizes = np.diff(edges)
            means = np.add.reduceat(self.y, edges[:-1]) / sizes
            scores = np.abs(np.diff(means)) / np.sqrt(1 / sizes[1:] + 1 / sizes[:-1])
            places = count - 2 * LEAST_RUN + 1
            if scores.min() >= self.noise(cuts) * stdtrit(count - len(sizes), 1 - RISK / places):
                break
            del cuts[int(scores.argmin())]
        return cuts

    def slope_within(self, cuts: Sequence[int]) -> tuple[float, float]:
        """Return the slope that the stretches between cuts have in common, and its error for a noise of one."""
        x = np.arange(len(self.y), dtype=np.float64)
        x -= _levels(x, cuts)
        return float(x @ self.y / (x @ x)), 1 / math.sqrt(x @ x)

    def is_sloped(self, cuts: Sequence[int]) -> bool:
        """Tell whether noise cannot explain the slope that the stretches between cuts have in common."""
        (slope, error), fitted = self.slope_within(cuts), len(cuts) + 2
        level = self.y - slope * np.arange(len(self.y))
        noise = self._noise_of(level - _levels(level, cuts), fitted)
        return bool(abs(slope) > noise * error * stdtrit(len(self.y) - fitted, 1 - RISK))

    def span_of_step(self, start: int, cut: int, stop: int, noise: float) -> tuple[int, int] | None:
        """Return the places between which the step surely lies, or `None` if it may as well be a slope."""
        y = self.y[start:stop] - self.y[start:stop].mean()
        sizes = np.arange(1, len(y))
        explained = np.cumsum(y)[:-1] ** 2 * len(y) / (sizes * (len(y) - sizes))  # By a step at each place.
        x = np.arange(len(y)) - (len(y) - 1) / 2
        best = explained[cut - start - 1]
        if (x @ y) ** 2 / (x @ x) > best - _AS_GOOD * noise**2:
            return None
        likely = start + sizes[explained >= best - 3 * _AS_GOOD * noise**2]
        return int(likely[0]) - 1, int(likely[-1])

    def creep(self, y: Values, cuts: Sequence[int], noise: float) -> list[Shift]:
        """Return how far `y` has come: along a slope, or by the small steps at `cuts`, whichever fits better."""
        count = len(y)
        x = np.arange(count) / (count - 1) - 0.5
        rise = float(x @ y / (x @ x))
        off_line, off_levels = y - y.mean() - rise * x, y - _levels(y, cuts)
        if cuts and off_levels @ off_levels + 2 * _AS_GOOD * noise**2 * len(cuts) < off_line @ off_line:
            first, last = cuts[0], cuts[-1]
            error = noise * math.sqrt(1 / first + 1 / (count - last))
            found = self.shift(y[:first].mean(), y[last:].mean(), error)
            found = found._replace(good=first // 2, bad=(last + count) // 2)  # The cuts' own places are not sure.
            rise = float(y[last:].mean() - y[:first].mean())
        else:
            error = self._noise_of(off_line, 2) / math.sqrt(x @ x)
            found = self.shift(y.mean() - rise / 2, y.mean() + rise / 2, error)
        return [found] if abs(rise) >= error * stdtrit(count - 2, 1 - RISK) else []

    def shift(self, before: float, after: float, error: float) -> Shift:
        """Return a move between two levels, over the whole series."""
        last, margin = len(self.y) - 1, error * float(stdtrit(len(self.y) - 2, 0.975))
        if not self._is_log:
            return Shift(0, last, float(before), float(after))
        low, high = (math.expm1(min(after - before + each, 200)) for each in (-margin, margin))
        return Shift(0, last, math.exp(before), math.exp(after), (low, high))


def _deviation(y: Values) -> float:
    """Estimate the noise from the differences between neighbours, which a few steps leave alone."""
    return MAD_TO_DEVIATION * float(np.median(np.abs(np.diff(y)))) / math.sqrt(2)


def _levels(y: Values, cuts: Sequence[int]) -> Values:
    return np.concatenate([np.full(stop - start, y[start:stop].mean()) for start, stop in pairwise([0, *cuts, len(y)])])


def _running_median(y: Values) -> Values:
    """It follows a step at once, and ignores up to four slow jobs in nine. Its window narrows to five at the ends."""
    medians = y
    for reach in range(LEAST_RUN - 1, min(4, (len(y) - 1) // 2) + 1):
        inner = np.median(np.lib.stride_tricks.sliding_window_view(y, 2 * reach + 1), axis=1)
        medians = np.pad(inner, reach, "edge") if medians is y else np.r_[medians[:reach], inner, medians[-reach:]]
    return medians

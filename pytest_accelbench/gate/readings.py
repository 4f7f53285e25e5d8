"""The rule for figures that a side reads once a run and that may vary: the user's own, and cold compile time.

It is pure. A pair's loss is how much worse the head's reading is than the base's, in the figure's own unit.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import fmean, stdev

from .._util.stats import student_quantile
from .._util.units import counted, format_quantity, format_time
from ..report import cells
from ..results import Loss, Tracked, Verdict
from .stats.sequential import FALSE_RED, Decision

COMPILE_TIME = "compile_time"
# A figure is unchanged on no fewer pairs. One that has few values can repeat by chance.
_LEAST_PAIRS = 3
# A loss of just the threshold is not past it, though in floating point 1 - 0.95 is over 0.05. This covers float32.
_ROUNDING = 1 + 1e-5

#: What one side read in one run, by name. `None` is a figure that was asked for and is not known.
Read = Mapping[str, Tracked | None]
Pair = tuple[Tracked, Tracked]


@dataclass(frozen=True)
class Rule:
    #: Fewer pairs can agree on a change by chance: a figure with two values does so in one case of 4 to that power.
    least_for_change: int
    most_pairs: int
    #: At each look, the chance of passing a loss that is at the threshold.
    false_green: float
    #: The threshold is never below this fraction, or this amount.
    least_threshold: float = 0.0
    least_loss: float = 0.0


_TRACKED = Rule(least_for_change=4, most_pairs=12, false_green=0.02)
# A compile is one sample that takes seconds, and moves by a tenth with the machine.
_COMPILING = Rule(least_for_change=3, most_pairs=8, false_green=0.05, least_threshold=0.2, least_loss=0.25)


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    reason: str
    #: `name +change`, if both sides had it.
    headline: str = ""
    pairs: int = 0
    #: No more pairs are wanted.
    is_final: bool = True
    #: So far it is worse by more than the threshold.
    is_suspect: bool = False
    loss: Loss | None = None


def allowed_loss(name: str, before: float, threshold: float) -> float:
    rule = _COMPILING if name == COMPILE_TIME else _TRACKED
    return max(max(threshold, rule.least_threshold) * abs(before) * _ROUNDING, rule.least_loss)


def judge(name: str, pairs: Collection[Pair], threshold: float, peers: float) -> Finding:
    """Judge a figure by independent pairs. `threshold` is the test's, and `peers` share the chance of a false red."""
    rule, count = _COMPILING if name == COMPILE_TIME else _TRACKED, len(pairs)
    _, figure = next(iter(pairs))
    before, after = (fmean(each.value for each in side) for side in zip(*pairs, strict=True))
    threshold = max(threshold if figure.threshold is None else figure.threshold, rule.least_threshold)
    allowed = allowed_loss(name, before, threshold)
    falling_is_worse = figure.better == "higher" or (figure.better is None and after < before)
    losses = [base.value - head.value if falling_is_worse else head.value - base.value for base, head in pairs]
    loss, spread = fmean(losses), stdev(losses) if count > 1 else math.inf

    def margin(risk: float) -> float:
        return student_quantile(count - 1, risk) * spread / math.sqrt(count) if count > 1 else math.inf

    levels, percent = _levels(name, before, after, figure.unit), f"{100 * threshold:.3g}%"
    headline = f"{name} {cells.change((after - before) / abs(before), None)}" if before else levels
    over, looks = f"over {counted(count, 'process pair')}", rule.most_pairs - rule.least_for_change + 1
    directions = 1 if figure.better else 2
    sure = margin(FALSE_RED / peers / looks / directions)
    moved = Loss(name, before, after, sure if count > 1 else None, loss > allowed)
    if count >= rule.least_for_change and abs(loss) > max(allowed, sure):
        if loss < 0:
            return Finding(Verdict.IMPROVED, f"{levels} {over}", headline, count)
        way_out = "" if figure.better else ". It has no better=, so a change either way fails"
        reason = f"{levels} {over}; the threshold is {percent}{way_out}"
        return Finding(Verdict.REGRESSED, reason, headline, count, loss=moved)
    if count >= _LEAST_PAIRS and loss + margin(rule.false_green) <= allowed:
        may_improve = -loss > allowed and count <= rule.least_for_change
        reason = f"{name} is sure to be no more than {percent} worse"
        return Finding(Verdict.UNCHANGED, reason, headline, count, is_final=not may_improve)
    if count >= rule.most_pairs:
        reason = f"{levels} {over} varies too much to tell from a change of {percent}; steady it, or raise threshold="
        return Finding(Verdict.INCONCLUSIVE, reason, headline, count, loss=moved)
    reason = f"--accel-gate-time ran out after {counted(count, 'reading')} of {name}"
    return Finding(Verdict.INCONCLUSIVE, reason, headline, count, is_final=False, is_suspect=loss > allowed, loss=moved)


def _levels(name: str, before: float, after: float, unit: str) -> str:
    if name == COMPILE_TIME:
        return f"{name} {format_time(before)} -> {format_time(after)}"
    was, now = format_quantity(before, unit), format_quantity(after, unit)
    return f"{name} {before:.12g} -> {after:.12g}" if was == now and before != after else f"{name} {was} -> {now}"


class _Series:
    """One figure's readings. What is drawn at random on import is the same in all of a template's forks."""

    def __init__(self) -> None:
        self._all: list[Pair] = []
        self._by_template: dict[int, Pair] = {}
        #: A quick repeat did not track it, as happens to a figure made from one that only a full run has.
        self.needs_full_runs = False

    def add(self, pair: Pair, template: int) -> None:
        self._all.append(pair)
        self._by_template.setdefault(template, pair)

    @property
    def is_constant(self) -> bool:
        return not self.needs_full_runs and len({each.value for pair in self._all for each in pair}) == 1

    @property
    def pairs(self) -> Collection[Pair]:
        """One for each template, unless there is no change that a template's luck could explain."""
        return self._all if self.is_constant else self._by_template.values()


class Readings:
    """The evidence on all such figures of one case."""

    def __init__(self) -> None:
        self._series: dict[str, _Series] = {}
        self._findings: dict[str, Finding] = {}

    def add(self, base: Read, head: Read, template: int, threshold: float, cases: float) -> None:
        names = {**self._findings, **head, **base}
        for name in names:
            if name in self._findings and self._findings[name].is_final:
                continue
            was, now = base.get(name), head.get(name)
            if was and now and was.unit == now.unit:
                series = self._series.setdefault(name, _Series())
                series.add((was, now), template)
                self._findings[name] = judge(name, series.pairs, threshold, cases * len(names))
            elif name not in {*base, *head} and self._series[name].is_constant:
                self._series[name].needs_full_runs = True
            else:
                self._findings[name] = Finding(Verdict.INCOMPARABLE, _mismatch(name, was, now))

    @property
    def are_settled(self) -> bool:
        return all(each.is_final for each in self._findings.values())

    @property
    def are_suspect(self) -> bool:
        return any(each.is_suspect for each in self._findings.values())

    @property
    def are_in_doubt(self) -> bool:
        """One of them has moved, so the next pair has to be a full run, in new templates."""
        return any(not (each.is_final or self._series[name].is_constant) for name, each in self._findings.items())

    def beside(self, timed: Decision | None) -> Decision:
        """Return the worst verdict, of these and of the time's if the case is timed."""
        found: list[Decision | Finding] = [*([timed] if timed else []), *self._findings.values()]
        verdict = min((each.verdict for each in found), key=lambda each: each.rank)
        # Something that could not be compared is named even beside a worse verdict.
        reasons = [each.reason for each in found if each.verdict in (verdict, Verdict.INCOMPARABLE)]
        timed = timed or Decision(verdict, pairs=max(each.pairs for each in found))
        return dataclasses.replace(timed, verdict=verdict, reason=cells.printable("; ".join(reasons)))

    def losses(self, verdict: Verdict) -> list[Loss]:
        return [each.loss for each in self._findings.values() if each.loss and each.verdict is verdict]

    def headline(self, verdict: Verdict) -> str:
        """Return the change in the first figure that has this verdict."""
        return cells.printable(next((each.headline for each in self._findings.values() if each.verdict is verdict), ""))


def _mismatch(name: str, was: Tracked | None, now: Tracked | None) -> str:
    if was and now:
        return f"the unit of {name} was {was.unit!r} and is {now.unit!r}"
    where = "the working tree" if was else "the base" if now else "either side"
    if name == COMPILE_TIME:
        return f"the cold {name} is not known on {where}, since a cache or an earlier call had compiled it"
    return f"{name} is not tracked on {where}"

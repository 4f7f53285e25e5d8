"""The rule for figures that a side reads once a run and that may vary: the user's own, and cold compile time.

It is pure. A pair's loss is how much worse the head's reading is than the base's, in the figure's own unit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from .._util.stats import student_quantile
from .._util.units import counted, format_quantity, format_time
from ..results import Tracked, Verdict

COMPILE_TIME = "compile_time"


@dataclass(frozen=True)
class Rule:
    #: Fewer pairs can agree on a change by chance: a figure with two values does so in one case of 4 to that power.
    least_pairs: int
    most_pairs: int
    #: At each look, the chance of taking noise for a loss, and of passing a loss that is at the threshold.
    false_red: float
    false_green: float
    #: The threshold is never below this fraction, or this amount.
    least_threshold: float = 0.0
    least_loss: float = 0.0


TRACKED = Rule(least_pairs=4, most_pairs=12, false_red=0.001, false_green=0.02)
# A compile is one sample that takes seconds, and moves by a tenth with the machine.
COMPILING = Rule(least_pairs=3, most_pairs=8, false_red=0.001, false_green=0.05, least_threshold=0.2, least_loss=0.25)


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: Verdict
    reason: str
    #: `name before -> after`, if both sides had it.
    headline: str = ""
    pairs: int = 0
    #: No more pairs are wanted.
    is_final: bool = True
    #: So far it is worse by more than the threshold.
    is_suspect: bool = False


def judge(name: str, pairs: Sequence[tuple[Tracked, Tracked]], threshold: float) -> Finding:
    """Judge a figure by its readings on the base and on the head. `threshold` is the test's."""
    rule, figure, count = COMPILING if name == COMPILE_TIME else TRACKED, pairs[-1][1], len(pairs)
    before, after = (fmean(each.value for each in side) for side in zip(*pairs, strict=True))
    threshold = max(threshold if figure.threshold is None else figure.threshold, rule.least_threshold)
    allowed = max(threshold * abs(before), rule.least_loss)
    falling_is_worse = figure.better == "higher" or (figure.better is None and after < before)
    losses = [base.value - head.value if falling_is_worse else head.value - base.value for base, head in pairs]
    loss, error = fmean(losses), stdev(losses) / math.sqrt(count) if count > 1 else math.inf

    def margin(risk: float) -> float:
        return student_quantile(count - 1, risk) * error if count > 1 else error

    headline, percent = f"{name} {_change(name, before, after, figure.unit)}", f"{100 * threshold:.3g}%"
    over = f"over {counted(count, 'process pair')}"
    if count >= rule.least_pairs and loss > max(allowed, margin(rule.false_red)):
        way_out = "" if figure.better else ". It has no better=, so a change either way fails"
        return Finding(
            name, Verdict.REGRESSED, f"{headline} {over}; the threshold is {percent}{way_out}", headline, count
        )
    if count >= rule.least_pairs and -loss > max(allowed, margin(rule.false_red)):
        return Finding(name, Verdict.IMPROVED, f"{headline} {over}", headline, count)
    may_improve = count < rule.least_pairs and -loss > allowed
    if loss + margin(rule.false_green) <= allowed:
        reason = f"{name} is sure to be no more than {percent} worse"
        return Finding(name, Verdict.UNCHANGED, reason, headline, count, is_final=not may_improve)
    if count >= rule.most_pairs:
        reason = f"{name} varies too much from run to run to show a change of {percent}, {over}; raise its threshold"
        return Finding(name, Verdict.INCONCLUSIVE, reason, headline, count)
    reason = f"--accel-gate-time ran out after {counted(count, 'reading')} of {name}"
    return Finding(name, Verdict.INCONCLUSIVE, reason, headline, count, is_final=False, is_suspect=loss > allowed)


def _change(name: str, before: float, after: float, unit: str) -> str:
    if name == COMPILE_TIME:
        return f"{format_time(before)} -> {format_time(after)}"
    was, now = format_quantity(before, unit), format_quantity(after, unit)
    return f"{before:.12g} -> {after:.12g}" if was == now and before != after else f"{was} -> {now}"

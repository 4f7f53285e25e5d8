"""What a bisection finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ...report.schema import Judgement
from ...results import Interval, Loss, Verdict
from ..followed import COUNTED, TIME


class Kind(Enum):
    #: One commit, confirmed against its parent.
    CULPRIT = "culprit"
    #: No single commit accounts for it.
    CREEP = "creep"
    #: The commits inside the range do not build or run.
    BROKEN = "broken"
    #: The comparisons inside the range were inconclusive.
    UNCONFIRMED = "unconfirmed"
    #: A branch took it over from the main line, by a merge. It is looked for there.
    INHERITED = "inherited"


class Move(NamedTuple):
    """What happened to one figure. `change` is `None` if the figure was zero before."""

    figure: str
    change: float | None
    interval: Interval | None
    before: float | None
    after: float | None

    @classmethod
    def of(cls, loss: Loss) -> "Move":
        if not loss.before:
            return cls(loss.figure, None, None, loss.before, loss.after)
        change, margin = (loss.after - loss.before) / abs(loss.before), (loss.margin or 0) / abs(loss.before)
        interval = (change - margin, change + margin) if margin else None
        return cls(loss.figure, change, interval, loss.before, loss.after)


def figures(found: Judgement) -> list[str]:
    """Name the figures that a verdict is about. The mean time and the median count as one."""
    names = [loss.figure for loss in found.losses]
    # Once a count or a peak is worse, the gate no longer judges the time.
    also_time = found.time_verdict is found.verdict and COUNTED.keys().isdisjoint(names)
    return [*names, TIME] if also_time or not names else names


def move_of(figure: str, found: Judgement, *, backwards: bool = False) -> Move:
    """With `backwards`, return the move from the judgement's head to its base."""
    for loss in found.losses:
        if loss.figure == figure:
            return Move.of(Loss(figure, loss.after, loss.before, loss.margin) if backwards else loss)
    if not backwards or found.change is None:
        return Move(found.figure, found.change, found.interval, found.base_time, found.head_time)
    interval = found.interval and (_undone(found.interval[1]), _undone(found.interval[0]))
    return Move(found.figure, _undone(found.change), interval, found.head_time, found.base_time)


def _undone(change: float) -> float:
    return 1 / max(1 + change, 1e-9) - 1


@dataclass(frozen=True)
class Finding:
    case: str
    figure: str
    kind: Kind
    #: It happened after the first of these commits, and by the last.
    line: Sequence[str]
    #: Of the last against the first.
    judgement: Judgement
    #: The merges that brought it in, outermost first.
    merges: Sequence[str] = ()
    #: For a merge that is itself the culprit: what was found on its branch.
    inside: Sequence["Finding"] = ()
    #: It is only what the other findings in the range leave unexplained.
    is_rest: bool = False

    @property
    def is_sure(self) -> bool:
        return self.judgement.verdict is Verdict.REGRESSED


@dataclass(frozen=True)
class Bisection:
    good: str
    bad: str
    #: It looked for improvements, so every judgement is of the older commit against the newer.
    better: bool
    commits: int
    #: Every selected case, at the two ends.
    ends: Mapping[str, Judgement]
    findings: Sequence[Finding]
    #: Why each commit that was stepped over could not be measured.
    stepped_over: Mapping[str, str]
    subjects: Mapping[str, str]
    notes: Sequence[str]

    @property
    def not_searched(self) -> dict[str, Judgement]:
        """The cases of which the two ends say nothing."""
        return {
            case: it for case, it in self.ends.items() if it.verdict is Verdict.INCONCLUSIVE or not it.verdict.compared
        }

    @property
    def is_complete(self) -> bool:
        """Something was compared, and nothing is left in doubt."""
        verdicts = {each.verdict for each in self.ends.values()}
        kinds = {it.kind for each in self.findings for it in (each, *each.inside)}
        in_doubt = not kinds.isdisjoint([Kind.BROKEN, Kind.UNCONFIRMED])
        in_doubt |= not verdicts.isdisjoint([Verdict.INCONCLUSIVE, Verdict.INCOMPARABLE])
        return any(each.compared for each in verdicts) and not in_doubt

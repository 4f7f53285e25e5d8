"""What a bisection finds."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ...measure.figures import FIGURES
from ...report.schema import Judgement
from ...results import Interval, Verdict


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
    """The figure that a verdict is about. `change` is `None` if that was zero before."""

    figure: str
    change: float | None
    interval: Interval | None

    @classmethod
    def of(cls, found: Judgement) -> "Move":
        if not found.worse:
            return cls(found.figure, found.change, found.interval)
        # A judgement has other figures than time only as text, since that is how released versions saved them.
        if percent := re.fullmatch(r"(.+?) ([-+][\d.]+)%(?: \((\S+)% to (\S+)%\))?", found.worse):
            interval = (float(percent[3]) / 100, float(percent[4]) / 100) if percent[3] else None
            return cls(percent[1], float(percent[2]) / 100, interval)
        name, _, levels = found.worse.partition(" ")
        for figure in FIGURES:
            if figure.name == name:
                before, after = map(figure.unit.parse, levels.split(" -> "))
                return cls(name, after / before - 1 if before else None, None)
        return cls(name, None, None)

    def reversed(self) -> "Move":
        """Return the same move, going the other way."""

        def back(change: float) -> float:
            return 1 / max(1 + change, 1e-9) - 1

        interval = self.interval and (back(self.interval[1]), back(self.interval[0]))
        return Move(self.figure, -1.0 if self.change is None else back(self.change), interval)


@dataclass(frozen=True)
class Finding:
    case: str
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
    def is_complete(self) -> bool:
        """Something was compared, and nothing is left in doubt."""
        verdicts = {each.verdict for each in self.ends.values()}
        in_doubt = any(each.kind in (Kind.BROKEN, Kind.UNCONFIRMED) for each in self.findings)
        return any(each.compared for each in verdicts) and Verdict.INCONCLUSIVE not in verdicts and not in_doubt

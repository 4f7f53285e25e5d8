"""What the evidence on one figure comes to. A case's verdict is the worst of its figures'."""

from dataclasses import dataclass

from ...results import Loss, Verdict
from ..case import Outcome

#: After the time limit, a suspect gets more pairs up to this many. No tracked figure gets more.
MOST_PAIRS = 12
#: A suspect that stays inconclusive fails if it may be this much worse.
ALARMING = 0.25


@dataclass(frozen=True)
class Assessment:
    verdict: Verdict
    reason: str
    #: Why it needs another pair, if it does.
    outcomes: frozenset[Outcome] = frozenset()
    #: For a figure other than time: `name +change`.
    headline: str = ""
    losses: tuple[Loss, ...] = ()
    pairs: int = 0
    #: It is not sure to be worse, but may be too much so to pass.
    is_alarming: bool = False

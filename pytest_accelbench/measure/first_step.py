"""Leave out the extra work that a model does only while its counter has its first value.

Undoing the counter would charge every call with `if self.steps % 100 == 0: ...`, which the user's loop rarely runs.
"""

from collections.abc import Callable
from contextlib import suppress

from ..call.step import Step
from ..count.operators import OperatorCounter
from ..state.assignments import Assignment
from ..state.rewinding import Rewinder

__tracebackhide__ = True


def skip_first_step(step: Step, trace: Callable[[], OperatorCounter], agree: Callable[[float], float]) -> None:
    """Have later calls start at the second step, if that only lacks some of the first's work, and the third is like it.

    This makes no call unless the model has a counter and stores no tensor. Otherwise the counter may be the position
    in a cache, or the work that is left out may be a remembered result.
    """
    rewinder = step.rewinder
    if agree(float(not rewinder.only_counts or bool(rewinder.carried))):
        return
    kept: list[Assignment] = []
    with suppress(Exception):  # The model may not run with its counters alone advanced.
        kept = _second_step(rewinder, trace, lambda condition: bool(agree(float(bool(condition)))))
    rewinder.carry(kept)


def _second_step(
    rewinder: Rewinder, trace: Callable[[], OperatorCounter], on_any_rank: Callable[[object], bool]
) -> list[Assignment]:
    def advance() -> list[Assignment]:
        rewinder.carried = rewinder.own_counters()
        return rewinder.carried

    first, at_second = trace(), advance()
    second = trace()
    # A number that has stopped changing has counted down the work, and not the steps.
    if on_any_rank(second.dispatched - first.dispatched or not second.elements or any(e.holds() for e in at_second)):
        return []
    if not on_any_rank(first.dispatched - second.dispatched):
        return []
    advance()
    return [] if on_any_rank(trace().dispatched != second.dispatched) else at_second

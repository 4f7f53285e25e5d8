"""Fail a call that would compile on every step of the user's loop, where a model's counters and logs are not undone."""

from collections.abc import Callable
from contextlib import suppress

from ..._util.units import first_few
from ...backends.counters import Counters, of_kind
from ...backends.work import Work
from ...call.step import Step
from ...errors import AccelError
from ...metrics.recorder import listing
from ...state.assignments import Assignment, is_number
from ..lazy_state import InputFlow
from .warmup import WarmUp

__tracebackhide__ = True

_STEPS = 8  # Dynamo's recompile limit. A value that only has to become dynamic takes two or three.


def check_counters(step: Step, work: Callable[..., Work], warm_up: WarmUp, agree: Callable[[float], float]) -> None:
    """Let the counters and logs go on from the latest call, until a call compiles nothing. Caches are still undone.

    If the model has neither, this makes no call.
    """
    rewinder, lasting = step.rewinder, step.rewinder.carried

    def advanced() -> list[Assignment]:
        unchanged = {(id(each.owner), each.path) for each in lasting if each.holds()}
        with step.mode.backend.meter.unseen():
            changed = [*rewinder.assignments(), *rewinder.numbers()]
        return [each for each in changed if (id(each.owner), each.path) not in unchanged]

    if not agree(float(any(map(_is_counter_or_log, found := advanced())))):
        return
    try:
        caches = _caches_among(found, step, work, agree)
        causes = Counters()
        for _ in range(_STEPS):
            going_on = [each for each in found if _is_counter_or_log(each) and id(each.owner) not in caches]
            if not agree(float(bool(going_on))):
                return
            rewinder.carried = [*lasting, *going_on]
            try:
                compiled = warm_up.compiled_by(work())
            except Exception:  # The position in a cache may pass its end, or may not fit a cache that was undone.
                return
            if compiled is None:
                return
            causes += compiled
            if agree(float(bool(of_kind(compiled, "gave_up")))):
                break
            found = advanced()
        raise AccelError(
            "In a loop, the call would compile again on every step, because it changes "
            f"{first_few([each.path for each in going_on], 4)}:{listing(causes, 'note', 2)}\n"
            "Keep a counter in a tensor, and update a log outside the compiled code. Shapes and Python values must not "
            "depend on either. If your loop resets them before each step, reset them in using(setup=...) too."
        )
    finally:
        step.drop_results()
        rewinder.carry(lasting)


def _is_counter_or_log(assignment: Assignment) -> bool:
    """Tell whether a value holds only numbers, or is a container that has grown. A KV cache can be the latter too."""
    has_grown = assignment.kind == "items" or (assignment.kind == "key" and assignment.was_absent)
    return has_grown or all(map(is_number, assignment.tensors()))


def _caches_among(
    found: list[Assignment], step: Step, work: Callable[..., Work], agree: Callable[[float], float]
) -> set[int]:
    """Return the ids of the grown containers, if the next call reads their tensors. It does not read those of a log."""
    grown = [each for each in filter(_is_counter_or_log, found) if any(tensor.ndim for tensor in each.tensors())]
    if not agree(float(bool(grown))):
        return set()
    # A copy tells a read of the stored tensor from a read of the input or the weight that it may be.
    step.rewinder.carried = [*step.rewinder.carried, *(copies := [each.copied() for each in grown])]
    stored = [tensor for each in copies for tensor in each.tensors()]
    is_read = True
    with suppress(Exception):
        is_read = InputFlow(step, work(eager=True), lambda: stored).reads_sources
    return {id(each.owner) for each in grown} if agree(float(is_read)) else set()

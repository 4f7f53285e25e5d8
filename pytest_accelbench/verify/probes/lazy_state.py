"""Probe: is the call still right once its model has built its tables? That is the call that was timed."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..differences import check_failure
from ..trials import Trials

__tracebackhide__ = True


def probe(trials: Trials) -> None:
    carried = trials.step.rewinder.carried
    # The reference builds its own table, from other random numbers or from weights that have not been stepped.
    is_comparable = not (trials.expectation.is_random or trials.step.mode.steps)
    if not trials.on_any_rank(is_comparable and any(each.is_new_object for each in carried)):
        return

    @contextmanager
    def built() -> Iterator[None]:
        for assignment in carried:
            assignment.apply()
        yield

    trials.step.inputs.renew()
    mismatches = trials.compare(trials.run_reference(), trials.call(under=built()))
    if trials.on_any_rank(mismatches):
        heading = f"Called again with what its first call has built, the result disagrees with {trials.label}:"
        raise check_failure(heading, mismatches, "Later calls must give the result of the call that builds it.")

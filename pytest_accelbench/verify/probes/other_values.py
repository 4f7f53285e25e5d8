"""Probe: does the call follow its inputs when they get other values at the same addresses?

The call has to agree with the reference on one variation of all its inputs, or else on one of a single input. The
first allows a kernel to rely on a triangular matrix, say, and the second allows weights that were packed beforehand.
Neither excuses a call that disagrees with its own eager run, which relies on the same things.
"""

from ...errors import AccelError
from ..differences import check_failure
from ..trials import STALE_ADVICE, Agreement, Trials

__tracebackhide__ = True

_SAME_FUNCTION_ADVICE = "Both sides run the same function, so look for the fault in the compiler or the device."


def probe(trials: Trials) -> None:
    agreement = trials.all_inputs_varied
    mismatches = agreement.mismatches
    heading = f"Called again with other values, the result disagrees with {trials.label}:"
    if trials.is_same_function:
        if _was_chance(trials, agreement):
            trials.note(f"it disagreed on one set of other values, and not on those near it: {mismatches[0].text}")
            mismatches = []
        if mismatches:
            raise check_failure(heading, mismatches, _SAME_FUNCTION_ADVICE)
        if trials.on_any_rank(trials.refusal):
            raise AccelError(
                f"Called again with other values, which {trials.label} accepts, the call raises "
                f"{trials.refusal or 'on another rank'}\n{_SAME_FUNCTION_ADVICE}"
            )
    if not mismatches:
        if not agreement.found and trials.step.inputs.leaves:
            trials.note(
                f"checked on the given values alone, since no others gave {trials.label} another answer to compare"
            )
    elif agreement.found:
        trials.note(f"it relies on something in the given values: with others, {mismatches[0].text}")
    elif any(each.found for each in trials.each_input_varied(floating=agreement.floating)):
        trials.note(f"it follows only some of its inputs: with all of them changed, {mismatches[0].text}")
    else:
        raise check_failure(heading, mismatches, STALE_ADVICE)


def _was_chance(trials: Trials, agreement: Agreement) -> bool:
    """Tell whether the two sides agree on values near those on which they disagreed.

    A fault shows on all of those. Unlucky rounding, or a value that lands on a ReLU's kink, does not.
    """
    variation = agreement.disagreed_on
    return variation is not None and variation.floating and trials.find_agreement(variation.nearby()).found

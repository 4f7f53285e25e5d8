"""Probe: does the result depend on what an earlier call has kept outside its arguments?

On changed inputs, call once as usual and once with the kept state taken away. A constant table is rebuilt the same,
and passes. A value that was computed from the earlier inputs is not.
"""

from ..differences import Mismatch, check_failure
from ..trials import Trials
from ..variations import FLOAT_VARIATIONS, INTEGER_VARIATIONS, Variation

__tracebackhide__ = True

_HEADING = "Called again with other values, the result depends on what an earlier call has kept:"
_ADVICE = "Compute it in every call. Pack weights before the measurement."


def probe(trials: Trials) -> None:
    with_floats = trials.all_inputs_varied.mismatches
    if not trials.on_any_rank(trials.captured.changed()):
        return
    has_raised = has_run = False
    for variation in (*(FLOAT_VARIATIONS if with_floats else ()), *INTEGER_VARIATIONS):
        if not trials.on_any_rank(variation.targets(trials.step.inputs)):
            continue
        trials.step.inputs.renew()
        try:
            mismatches = _changed_by_reset(trials, variation)
            has_run = True
        except Exception as error:  # The call may refuse these values, or may not run without its state.
            trials.note_skipped("for values kept from earlier calls", error, may_retry=True)
            has_raised = True
            mismatches = with_floats if variation is FLOAT_VARIATIONS[0] and trials.captured.has_new_tensors() else []
        if trials.on_any_rank(mismatches):
            raise check_failure(_HEADING, mismatches, _ADVICE)
    trials.is_incomplete |= has_raised and not has_run


def _changed_by_reset(trials: Trials, variation: Variation) -> list[Mismatch]:
    with variation.applied(trials.step.inputs, trials.step.mode.backend):
        usual, repeated = trials.call(eager=True), trials.call(eager=True)
        with trials.captured.reset():
            without_state = trials.call(eager=True)
        return trials.between_calls(usual, repeated, without_state)

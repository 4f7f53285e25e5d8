"""Probe: is the call still right on the given values? This is the fallback where no other values could confirm it."""

from ...errors import AccelError
from ..differences import check_failure
from ..trials import STALE_ADVICE, Trials
from ..variations import FLOAT_VARIATIONS

__tracebackhide__ = True


def probe(trials: Trials) -> None:
    if trials.all_inputs_varied.found:
        return
    if (trial := trials.run_both(None)) and trial.mismatches:
        raise check_failure(f"Called again, the result disagrees with {trials.label}:", trial.mismatches, STALE_ADVICE)
    # A call that is its own reference agrees with itself even when it remembers its answer.
    has_kept_tensors = trials.is_own and trials.on_any_rank(trials.captured.has_new_tensors())
    if has_kept_tensors and FLOAT_VARIATIONS[0].targets(trials.step.inputs):
        raise AccelError(f"Called again with other values, the result is the same as before.\n{STALE_ADVICE}")

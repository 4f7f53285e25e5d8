"""Probe: does a module that has state also count on zeros in a workspace?

Where the reference's module has state too, a tensor that only the call writes may be the same state in another form,
so it cannot be filled with other values. Call both sides twice in a row instead. Their states then advance alike, and
a workspace holds what the first call left in it.
"""

from ..._util.units import first_few
from ..differences import check_failure
from ..effects import is_in_module
from ..trials import Trials

__tracebackhide__ = True


def probe(trials: Trials) -> None:
    reference, inputs = trials.expectation.effects, trials.step.inputs
    paths = [path for path in trials.zeros_only_the_call_overwrites() if is_in_module(path)]
    if not trials.on_any_rank(paths and any(map(is_in_module, reference.writes))):
        return
    names = first_few(paths, 4) if paths else "another rank's module"
    if trials.on_any_rank(trials.overwrites_inputs or reference.in_place or inputs.writes_leaves):
        trials.note_skipped(f"without zeros in {names}", "a second call would find its inputs overwritten")
        return
    inputs.renew()
    try:
        # Eager, because the advanced state could make compiled code compile again.
        mismatches = trials.compare(trials.run_reference(calls=2), trials.call(eager=True, calls=2))
    except Exception as error:  # A cache may be full, or tied to the first call's autograd graph.
        trials.note_skipped(f"without zeros in {names}", error)
        mismatches = []
    outputs = [each for each in mismatches if each.key.path in reference.output.arrays]
    if trials.on_any_rank(outputs):
        heading = f"Called twice in a row, so without zeros in {names}, the result disagrees with {trials.label}:"
        raise check_failure(heading, outputs, "Clear a workspace within the call.")

"""Probe: does the result depend on memory that the call allocates and never writes?

In an eager call, `Trials.call` fills new memory with NaN or with the type's largest value, so every other probe finds
most such faults. Two gaps are left: compiled code allocates for itself, and for bool, int8 and uint8 the largest value
is often the right answer.
"""

import torch

from ..._compat.allocation import NewBytesZeroed
from ...errors import AccelError
from ..differences import check_failure
from ..trials import Trials

__tracebackhide__ = True


def probe(trials: Trials) -> None:
    if trials.step.mode.backend.lazy:  # XLA has no unwritten memory.
        return
    trials.step.inputs.renew()
    for check in (_look_for_fill_values, _compare_two_fills) if trials.compiled else (_compare_two_fills,):
        try:
            check(trials)
        except AccelError:
            raise
        except Exception as error:  # The call may not fit in memory uncompiled, or may not run under a dispatch mode.
            trials.note_skipped("for unwritten memory", error)


def _look_for_fill_values(trials: Trials) -> None:
    """Make one eager call. Only fill values count, since eager code may round otherwise than the code under test."""
    ours, theirs = trials.call(eager=True), trials.expectation.effects
    pairs = trials.expectation.diff(ours, {}).output_pairs() or {}
    results: list[tuple[str, object, object]] = []
    results += [(path, ours.output.arrays[path], theirs.output.arrays[key]) for path, key in pairs.items()]
    results += [(f"the gradient of {name}", grad, None) for name, grad in ours.grads.items()]
    results += [
        (ours.display_name(path), write.after, theirs.writes[path].after)
        for path, write in ours.writes.items()
        if path in theirs.writes
    ]
    for name, actual, expected in results:
        if _has_fill_value(actual) and not _has_fill_value(expected):
            raise AccelError(f"Part of {name} is never written: it holds what torch.empty was made to return.")


def _has_fill_value(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    if value.is_floating_point() or value.is_complex():
        return bool(value.isnan().any())
    return value.itemsize > 1 and bool((value == torch.iinfo(value.dtype).max).any())


def _compare_two_fills(trials: Trials) -> None:
    """Fail if the result changes when new one-byte memory holds zeros in place of its largest value."""
    zeroing = NewBytesZeroed()
    zeroed = trials.call(eager=True, under=zeroing)
    if not trials.on_any_rank(zeroing.was_used):
        return
    usual, repeated = trials.call(eager=True), trials.call(eager=True)
    mismatches = trials.between_calls(usual, repeated, zeroed)
    if trials.on_any_rank(mismatches):
        # The reference may leave room unwritten too, as in a cache, but not in a tensor that it returns directly.
        with NewBytesZeroed():
            reference_zeroed = trials.run_reference().effects
        spare = trials.run_reference().changed_in(reference_zeroed)
        mismatches = [each for each in mismatches if each.key not in spare or each.key.path in usual.output.listed]
    if trials.on_any_rank(mismatches):
        heading = "The result depends on memory that is never written. It changes with what torch.empty returns:"
        raise check_failure(heading, mismatches)

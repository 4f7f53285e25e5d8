"""Probe: does the call count on zeros in a workspace or in an output argument?

Scaling and rolling leave zeros as they are, so this probe replaces the zeros that the first call overwrote.
"""

from contextlib import suppress

import torch

from ..._compat.torch import is_wrapper_subclass
from ...state.tensors import writable
from ..differences import Mismatch, ResultKey, check_failure
from ..effects import Write, is_in_module, tensors_of
from ..trials import Trials
from ..variations import overwritten

__tracebackhide__ = True

_MOST_OUTPUTS = 4
_ADVICE = "Clear a workspace within the call, and write every element of an output."

#: Values to put in some of a call's tensors, by path.
Filling = dict[str, torch.Tensor]


def probe(trials: Trials) -> None:
    fillings = _fillings(trials)
    for at in range(trials.most_on_any_rank(len(fillings))):
        filling = fillings[at] if at < len(fillings) else {}
        mismatches: list[Mismatch] = []
        with suppress(Exception):  # The function may refuse these values.
            mismatches = _run_filled(trials, filling)
        if trials.on_any_rank(mismatches):
            names = ", ".join(map(trials.expectation.effects.display_name, filling))
            heading = f"Called again without zeros in {names}, the result disagrees with {trials.label}:"
            raise check_failure(heading, mismatches, _ADVICE)


def _fillings(trials: Trials) -> list[Filling]:
    """Return what to try: the call's workspaces as it left them, and then each output argument filled with a number."""
    reference = trials.expectation.effects
    has_state = any(map(is_in_module, reference.writes))

    def is_workspace(path: str, after: torch.Tensor) -> bool:
        if path in reference.writes or (after.numel() == 1 and not after.is_floating_point()):  # A counter.
            return False
        return not (has_state if is_in_module(path) else trials.expectation.reads(path))

    workspaces = {path: after for path, after in trials.overwritten_zeros.items() if is_workspace(path, after)}
    outputs = [{path: _full(after)} for path, after in reference.overwritten_zeros().items() if not is_in_module(path)]
    return [each for each in (workspaces, *outputs[:_MOST_OUTPUTS]) if each]


def _run_filled(trials: Trials, filling: Filling) -> list[Mismatch]:
    step = trials.step
    step.inputs.renew()
    clean = trials.run_reference() if step.inputs.fresh or trials.has_upstream else trials.expectation
    targets = _targets_of(filling, tensors_of(step))
    with overwritten(list(targets.values()), [filling[path] for path in targets], step.mode.backend):
        filled = trials.run_reference()
        before, after = clean.effects.writes, filled.effects.writes
        outputs = {ResultKey(path) for path in targets if _only_overwrites(before.get(path), after.get(path))}
        if trials.on_any_rank(clean.changed_in(filled.effects) - outputs):  # The reference needs the zeros too.
            return []
        return trials.compare(filled, trials.call())


def _full(result: torch.Tensor) -> torch.Tensor:
    """Return values that are large enough to show in `result`. Integers may be indices, so they stay small."""
    largest = float(result.double().nan_to_num(0, 0, 0).abs().max()) if result.is_floating_point() else 0
    return torch.full_like(result, largest or 1)


def _targets_of(filling: Filling, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return writable views of the tensors in `filling`. Only dense leaves of the same shape can be filled."""
    found = {path: tensors[path] for path in filling if path in tensors and tensors[path].is_leaf}
    dense = {path: each for path, each in found.items() if each.layout == torch.strided and not each.is_nested}
    views = {path: writable(each) for path, each in dense.items() if not is_wrapper_subclass(each)}
    return {path: view for path, view in views.items() if view.shape == filling[path].shape}


def _only_overwrites(clean: Write | None, filled: Write | None) -> bool:
    """Tell whether each element of a tensor that was filled is either left alone, or ends up as it did from zero."""
    if clean is None or filled is None:
        return False
    before, after, expected = (each.to(torch.complex128) for each in (filled.before, filled.after, clean.after))
    return bool(((after == before) | after.isclose(expected)).all())

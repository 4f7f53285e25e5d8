"""Probe: does the call count on zeros in a workspace or in an output argument?

Scaling and rolling leave zeros as they are, so this probe replaces the zeros that the first call overwrote.
"""

import re
from collections import defaultdict
from contextlib import ExitStack

import torch

from ..._compat.torch import is_wrapper_subclass
from ..._util.units import first_few
from ...errors import AccelError
from ...state.tensors import writable
from ..differences import ResultKey, check_failure
from ..effects import Write, is_in_module, tensors_of
from ..trials import Trials, described
from ..variations import overwritten

__tracebackhide__ = True

_MOST_SINGLY = 8
_ADVICE = "Clear a workspace within the call, and write every element of an output."

#: Values to put in some of a call's tensors, by path.
Filling = dict[str, torch.Tensor]


def probe(trials: Trials) -> None:
    fillings = [each for each in (_workspaces(trials), *_outputs(trials)) if each]
    for at in range(trials.most_on_any_rank(len(fillings))):
        _try(trials, fillings[at] if at < len(fillings) else {})


def _workspaces(trials: Trials) -> Filling:
    """Return what the first call left in its workspaces. `module_state` covers modules that have state as well."""
    has_state = any(map(is_in_module, trials.expectation.effects.writes))
    return {
        path: after
        for path, after in trials.zeros_only_the_call_overwrites().items()
        if not (has_state if is_in_module(path) else trials.expectation.reads(path))
    }


def _outputs(trials: Trials) -> list[Filling]:
    """Return a filling for each zeroed argument that the reference writes. Many are grouped as `keys[*]` would be."""
    reference = trials.expectation.effects
    outputs = {path: _full(after) for path, after in reference.overwritten_zeros().items() if not is_in_module(path)}
    groups: dict[object, Filling] = defaultdict(dict)
    for path, values in outputs.items():
        argument, _, rest = path.partition("]")
        groups[path if len(outputs) <= _MOST_SINGLY else (argument, re.sub(r"\d+", "", rest))][path] = values
    return list(groups.values())


def _try(trials: Trials, filling: Filling) -> None:
    step, display_name = trials.step, trials.expectation.effects.display_name
    step.inputs.renew()
    targets = _targets_of(filling, tensors_of(step))
    if unfilled := [display_name(path) for path in filling if path not in targets]:
        trials.note_skipped(f"without zeros in {first_few(unfilled, 4)}", "that memory cannot be filled")
    names = first_few([display_name(path) for path in targets], 4) if targets else "another rank's memory"
    if not trials.on_any_rank(targets):
        return
    with ExitStack() as stack:
        try:
            clean = trials.run_reference() if step.inputs.fresh or trials.has_upstream else trials.expectation
            stack.enter_context(
                overwritten([*targets.values()], [filling[path] for path in targets], step.mode.backend)
            )
            filled = trials.run_reference()
        except Exception as error:  # The reference may refuse these values.
            trials.note_skipped(f"without zeros in {names}", error)
            filled = None
        if trials.on_any_rank(filled is None) or filled is None:
            return
        before, after = clean.effects.writes, filled.effects.writes
        outputs = {ResultKey(path) for path in targets if _only_overwrites(before.get(path), after.get(path))}
        if trials.on_any_rank(clean.changed_in(filled.effects) - outputs):  # The reference needs the zeros too.
            return
        try:
            effects = trials.call()
        except Exception as error:
            if step.mode.backend.is_out_of_memory(error):
                trials.note_skipped(f"without zeros in {names}", error)
                return
            raise AccelError(
                f"Called again without zeros in {names}, the call raises {described(error)}\n"
                f"Unlike {trials.label}, it needs zeros there. {_ADVICE}"
            ) from error
        mismatches = trials.compare(filled, effects)
    if trials.on_any_rank(mismatches):
        heading = f"Called again without zeros in {names}, the result disagrees with {trials.label}:"
        raise check_failure(heading, mismatches, _ADVICE)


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

"""Memory that a kernel may wrongly count on being zero. Scaling and rolling leave zeros as they are."""

from collections.abc import Callable

import torch

from .._compat.torch import is_wrapper_subclass
from ..state.tensors import writable
from .effects import SELF, Effects
from .host_values import Write

_MOST_OUTPUTS = 4

#: Values for some of a call's tensors, by path.
Filling = dict[str, torch.Tensor]


def fillings(actual: Effects, reference: Effects, reads: Callable[[str], bool]) -> list[Filling]:
    """Return what to try: the call's workspaces as it left them, and then each output argument full of something."""
    has_state = any(path.startswith(SELF) for path in reference.writes)

    def is_workspace(path: str, after: torch.Tensor) -> bool:
        if path in reference.writes or (after.numel() == 1 and not after.is_floating_point()):  # A counter.
            return False
        return not (has_state if path.startswith(SELF) else reads(path))

    workspaces = {path: after for path, after in _written_zeros(actual).items() if is_workspace(path, after)}
    outputs = [{path: _full(after)} for path, after in _written_zeros(reference).items() if not path.startswith(SELF)]
    return [each for each in (workspaces, *outputs[:_MOST_OUTPUTS]) if each]


def _written_zeros(effects: Effects) -> Filling:
    def was_zero(write: Write) -> bool:
        before, after = write.before, write.after
        if not (isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor)):
            return False
        return before.shape == after.shape and not before.bool().any()

    return {path: write.after for path, write in effects.writes.items() if was_zero(write)}


def _full(result: torch.Tensor) -> torch.Tensor:
    """Return values that are large enough to show in `result`. Integers may be indices, so they stay small."""
    largest = float(result.double().nan_to_num(0, 0, 0).abs().max()) if result.is_floating_point() else 0
    return torch.full_like(result, largest or 1)


def targets_of(filling: Filling, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return views of those of the tensors that can take their values."""
    found = {path: tensors[path] for path in filling if path in tensors and tensors[path].is_leaf}
    dense = {path: each for path, each in found.items() if each.layout == torch.strided and not each.is_nested}
    views = {path: writable(each) for path, each in dense.items() if not is_wrapper_subclass(each)}
    return {path: view for path, view in views.items() if view.shape == filling[path].shape}


def only_overwrites(clean: Write | None, filled: Write | None) -> bool:
    """Tell whether each element of a tensor that was filled is either left alone, or ends up as it did from zero."""
    if clean is None or filled is None:
        return False
    before, after, expected = (each.to(torch.complex128) for each in (filled.before, filled.after, clean.after))
    return bool(((after == before) | after.isclose(expected)).all())

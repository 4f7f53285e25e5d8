"""Give two implementations the same weights, and pair their parameters."""

from collections.abc import Mapping
from typing import Any

import torch

from .objects import modules_in
from .placing import Placer


def counterparts(ours: Mapping[str, torch.Tensor], theirs: Mapping[str, torch.Tensor]) -> dict[str, str] | None:
    """Map each name in `ours` to one in `theirs`: by name, or else by order. `None` if the shapes fit neither way."""
    for names in (list(ours), list(theirs)) if ours.keys() == theirs.keys() else (list(theirs),):
        if [tensor.shape for tensor in ours.values()] == [theirs[name].shape for name in names]:
            return dict(zip(ours, names, strict=True))
    return None


def _state_dict(fn: Any) -> dict[str, torch.Tensor]:
    return {
        f"{path}{name}": value
        for path, module in modules_in(fn)
        for name, value in module.state_dict().items()
        if isinstance(value, torch.Tensor)
    }


def with_weights_of(donor: Any, fn: Any) -> Any:
    """Return a copy of `fn` that has `donor`'s weights, or `fn` itself if their shapes do not match."""
    theirs = _state_dict(donor)
    names = counterparts(_state_dict(fn), theirs)
    if not names or fn is donor:
        return fn
    fn = Placer(None, None, always_copy=True)(fn)
    for name, tensor in _state_dict(fn).items():
        tensor.copy_(theirs[names[name]])
    return fn

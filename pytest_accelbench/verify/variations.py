"""Give a call's inputs other values for a while, at the same addresses.

A kernel may rely on a property of the given values, so each variation preserves different properties.
Scaling keeps signs, zeros, order and symmetry. Rolling keeps every row, and so its sum and its norm.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from .._compat.torch import inner_tensors, stored_values
from ..backends.base import Backend
from ..state.inputs import Inputs
from ..state.objects import is_module, values_in
from ..state.tensors import independent_copy, is_read_only, writable


def _scaled(values: torch.Tensor) -> torch.Tensor:
    if values.dtype == torch.bool:
        return values
    if is_floating(values):
        return values * 0.75
    return torch.where(values < 0, values, values // 2)  # A negative one may be a marker, such as the label -100.


def _halved_above_one(values: torch.Tensor) -> torch.Tensor:
    return torch.where(values == 1, values, _scaled(values))


def _rolled(values: torch.Tensor) -> torch.Tensor:
    dimension = next((at for at, size in enumerate(values.shape) if size > 1), None)
    if dimension is None:
        return values
    # Sorted integers may be offsets, and out of order they would send a kernel out of bounds.
    if not is_floating(values) and values.dtype != torch.bool and bool((values.diff(dim=dimension) >= 0).all()):
        return values
    return values.roll(1, dimension)


def _tilted(change: Callable[[torch.Tensor], torch.Tensor], share: float, values: torch.Tensor) -> torch.Tensor:
    """Make the change, and shrink each column by another factor: a normalisation would undo a common one."""
    factors = torch.linspace(1 - share, 1, values.shape[-1] if values.ndim else 1, device="cpu").squeeze()
    return change(values) * factors.to(values)


def is_floating(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@dataclass(frozen=True)
class Variation:
    """One way to change the values of a call's inputs."""

    change: Callable[[torch.Tensor], torch.Tensor]
    #: True changes the floating inputs. False changes the integer and boolean ones.
    floating: bool = True
    #: Change only the input at this position among those.
    only: int | None = None

    def nearby(self) -> list["Variation"]:
        """Return variations with values of the same kind as this one's, which round differently."""
        return [replace(self, change=partial(_tilted, self.change, share)) for share in (1 / 16, 1 / 8)]

    def targets(self, inputs: Inputs) -> list[torch.Tensor]:
        """Return writable views of the inputs to change."""
        memory = [part for tensor in _arrays(inputs) for part in _memory_of(tensor)]
        chosen = [tensor for tensor in memory if is_floating(tensor) == self.floating and tensor.numel()]
        chosen = [tensor for tensor in chosen if not is_read_only(tensor)]
        return chosen if self.only is None else chosen[self.only : self.only + 1]

    @contextmanager
    def applied(self, inputs: Inputs, backend: Backend) -> Iterator[None]:
        targets = self.targets(inputs)
        with backend.meter.unseen():
            copies = map(independent_copy, targets)
            # Most operators are missing for float8.
            wide = (each.float() if each.is_floating_point() and each.itemsize == 1 else each for each in copies)
            values = [self.change(each) for each in wide]
        with overwritten(targets, values, backend):
            del values
            yield


@contextmanager
def overwritten(targets: list[torch.Tensor], values: list[torch.Tensor], backend: Backend) -> Iterator[None]:
    """Write `values` into `targets` for the length of the block."""
    with backend.meter.unseen():
        before = [independent_copy(target) for target in targets]
    try:
        with backend.meter.unseen():
            _write(targets, values, backend)
        del values  # The call may need the memory.
        yield
    finally:
        with backend.meter.unseen():
            _write(targets, before, backend)


def scaled_and_rolled(values: torch.Tensor) -> torch.Tensor:
    return _rolled(_scaled(values))


def _halved_and_rolled(values: torch.Tensor) -> torch.Tensor:
    return _rolled(_halved_above_one(values))


#: Each is in the order to try. The first of the floating ones changes the most.
FLOAT_VARIATIONS = Variation(scaled_and_rolled), Variation(_scaled), Variation(_rolled)
INTEGER_VARIATIONS = Variation(_rolled, floating=False), Variation(_scaled, floating=False)
#: For integers beside inputs that have been varied already. These never make a length or a divisor zero.
SAFE_INTEGER_VARIATIONS = Variation(_rolled, floating=False), Variation(_halved_above_one, floating=False)


def of_one_input(position: int, *, floating: bool) -> list[Variation]:
    """Return variations of one floating input, or of one of the others."""
    return [replace(each, only=position) for each in (FLOAT_VARIATIONS[1:] if floating else SAFE_INTEGER_VARIATIONS)]


def strongest_for(position: int, *, floating: bool) -> Variation:
    """Return the variation of one input that preserves least: both of those in `of_one_input` at once."""
    return Variation(scaled_and_rolled if floating else _halved_and_rolled, floating, only=position)


def all_targets(inputs: Inputs) -> list[torch.Tensor]:
    """Return every input that can be varied, the floating ones first."""
    return [*FLOAT_VARIATIONS[0].targets(inputs), *INTEGER_VARIATIONS[0].targets(inputs)]


def _arrays(inputs: Inputs) -> list[torch.Tensor]:
    found = list(inputs.leaves)
    if numpy := sys.modules.get("numpy"):
        for _, leaf in values_in(inputs.detached, skip=is_module, as_object=True):
            usable = type(leaf) is numpy.ndarray and leaf.dtype.kind in "fi" and leaf.dtype.isnative
            if usable and leaf.flags.writeable and min(leaf.strides, default=0) >= 0:
                found.append(torch.from_numpy(leaf))
    return found


def _memory_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return views of a tensor's values. The indices and offsets that give it its structure are left out."""
    if inner := inner_tensors(tensor):
        return [part for each in inner.values() if is_floating(each) for part in _memory_of(each)]
    if tensor.is_quantized or tensor.is_mkldnn or tensor.is_meta:
        return []
    if tensor.is_nested:
        return list(tensor.detach().unbind())
    return [writable(tensor) if tensor.layout == torch.strided else stored_values(tensor)]


def _write(targets: list[torch.Tensor], values: list[torch.Tensor], backend: Backend) -> None:
    for target, new in zip(targets, values, strict=True):
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(new)
    backend.wait(targets)

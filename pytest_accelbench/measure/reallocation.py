"""Move tensors to fresh memory. Where they happen to lie can change a time by several percent."""

import inspect
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from .placing import modules_in, state_of, tensors_in


def held_by(fn: Callable[..., Any], arguments: object) -> list[torch.Tensor]:
    """Find a call's tensors: in its arguments, its modules and its closure."""
    held: list[object] = [fn, arguments]
    if isinstance(fn, partial):
        held += [fn.args, fn.keywords]
    if inspect.isfunction(fn):
        for cell in fn.__closure__ or ():
            with suppress(ValueError):  # A variable that is not yet assigned.
                held.append(cell.cell_contents)
    return [
        *tensors_in(held).values(),
        *(each for _, module in modules_in(held) for each in state_of(module)),
    ]


@contextmanager
def reallocator(tensors: Iterable[torch.Tensor]) -> Iterator[Callable[[], None]]:
    """Yield a function that moves the tensors, and put them back afterwards.

    The objects stay the same, so nothing recompiles. The first memory stays alive, for whatever has its address.
    """
    originals = {id(tensor): (tensor, tensor.data) for tensor in tensors if _movable(tensor)}
    luck = random.Random()
    spacers: list[torch.Tensor] = []

    def move() -> None:
        copies: dict[int, torch.UntypedStorage] = {}
        earlier = spacers[:]
        spacers.clear()
        for tensor, _ in originals.values():
            storage = tensor.untyped_storage()
            earlier.append(tensor.data)  # Or the next copy would take its place.
            if storage.data_ptr() not in copies:
                spacers.append(torch.empty(64 * luck.randrange(1, 1024), dtype=torch.uint8, device=tensor.device))
                copies[storage.data_ptr()] = storage.clone()
            moved = tensor.data.new_empty(0)
            tensor.data = moved.set_(copies[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride())

    try:
        yield move
    finally:
        for tensor, data in originals.values():
            tensor.data = data


def _movable(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not plain or tensor.is_quantized or tensor.is_inference() or tensor.is_conj() or tensor.is_neg():
        return False
    # A lazy tensor has no memory of its own, and a copy of pinned memory would not be pinned.
    with suppress(RuntimeError):
        return tensor.is_leaf and bool(tensor.untyped_storage().data_ptr()) and not tensor.is_pinned()
    return False

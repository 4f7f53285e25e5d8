"""Move tensors to fresh memory. Where they happen to lie can change a time by several percent."""

import inspect
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from .objects import closure_of, walk
from .tensors import address_of


def held_by(fn: Callable[..., Any], arguments: object) -> list[torch.Tensor]:
    """Find a call's tensors: in its arguments, its modules and its closure."""
    closure = closure_of(fn) if inspect.isfunction(fn) else {}
    return [node.value for node in walk((fn, arguments, closure)) if isinstance(node.value, torch.Tensor)]


@contextmanager
def reallocator(tensors: Iterable[torch.Tensor]) -> Iterator[Callable[[], None]]:
    """Yield a function that moves the tensors, and put them back afterwards.

    The objects stay the same, so nothing recompiles. The first memory stays alive, for whatever has its address.
    """
    tensors = list(tensors)
    # The views of a tensor that cannot move have to stay with it.
    fixed = {address_of(tensor) for tensor in tensors if not _movable(tensor)}
    originals = {id(tensor): (tensor, tensor.data) for tensor in tensors if address_of(tensor) not in fixed}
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
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or address_of(tensor) is None:
        return False
    # A copy of pinned memory would not be pinned.
    with suppress(RuntimeError):
        special = tensor.is_inference() or tensor.is_conj() or tensor.is_neg() or tensor.is_pinned()
        return tensor.is_leaf and not special
    return False

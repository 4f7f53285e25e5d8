"""One object as it was, to be put back. There is a class for each way in which an object holds state."""

import array
import gc
import io
import itertools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import torch

from .._compat.torch import inner_tensors, version_of
from .objects import Contents, contents_of, fill
from .tensors import address_of, same_bits, set_aside, writable


class Snapshot(Protocol):
    def changed(self) -> bool: ...

    def restore(self) -> None: ...


class Bindings:
    """Which objects a container or an instance holds. A tensor's gradient is left to `Gradient`."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._contents = self._now()

    def _now(self) -> Contents:
        contents = contents_of(self._owner) or Contents()
        if isinstance(self._owner, torch.Tensor):
            contents.attributes.pop("grad", None)
        return contents

    def changed(self) -> bool:
        now, then = self._now(), self._contents
        if len(now.items) != len(then.items) or list(now.attributes) != list(then.attributes):
            return True
        return not all(map(operator.is_, (*(now.keys or ()), *now.values()), (*(then.keys or ()), *then.values())))

    def restore(self) -> None:
        fill(self._owner, self._contents)


class Gradient:
    """Which tensor is a leaf's gradient."""

    def __init__(self, leaf: torch.Tensor) -> None:
        self._leaf, self._grad = leaf, leaf.grad

    def changed(self) -> bool:
        return not self._leaf.is_leaf or self._leaf.grad is not self._grad

    def restore(self) -> None:
        self._leaf.grad = self._grad


class Layout:
    """Where a tensor lies, which `resize_`, `t_` and assigning to `data` change."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._data = tensor, tensor.data

    def changed(self) -> bool:
        def described(tensor: torch.Tensor) -> object:
            return address_of(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()

        return described(self._tensor) != described(self._data)

    def restore(self) -> None:
        self._tensor.data = self._data


class Leaf:
    """Whether a leaf requires grad. Writing to one that does not can make it part of a graph."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._requires_grad = tensor, tensor.requires_grad

    def changed(self) -> bool:
        return self._tensor.requires_grad != self._requires_grad

    def restore(self) -> None:
        with suppress(RuntimeError):  # A view cannot be detached, and follows its base.
            (self._tensor if self._tensor.is_leaf else self._tensor.detach_()).requires_grad_(self._requires_grad)


class Values:
    """A tensor's values. They are put back into the same memory, so views of it stay views."""

    def __init__(self, tensor: torch.Tensor, *, on_host: bool) -> None:
        self._tensor = tensor
        self._version = version_of(tensor)
        # A hand-written kernel can write to a tensor without torch knowing, so the values are compared too.
        self._by_value = address_of(tensor) is not None
        self._values = set_aside(writable(tensor), on_host=on_host)

    def changed(self) -> bool:
        if version_of(self._tensor) != self._version:
            return True
        return self._by_value and not same_bits(writable(self._tensor).to(self._values.device), self._values)

    def keep_on_device(self) -> None:
        if self._by_value:
            self._values = self._values.to(self._tensor.device)

    def restore(self) -> None:
        with torch.inference_mode(self._tensor.is_inference()), torch.no_grad():
            target = writable(self._tensor)
            if target.layout != torch.strided:  # The number of its elements may have changed.
                target = self._tensor
                if target.layout != torch.sparse_coo:
                    target.resize_as_sparse_(self._values)
            target.copy_(self._values)
        self._version = version_of(self._tensor)


class Accessed:
    """State that an object hands out and takes back, such as a random generator's."""

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self._get, self._put = get, put
        self._state = get()

    def changed(self) -> bool:
        return bool(_comparable(self._get()) != _comparable(self._state))

    def restore(self) -> None:
        self._put(self._state)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _comparable(each) for key, each in state.items()}
    if isinstance(state, tuple):
        return tuple(map(_comparable, state))
    if isinstance(state, torch.Tensor):
        return state.tolist()
    return state.tobytes() if hasattr(state, "tobytes") else state


class Progress:
    """How far an iterator has got. It cannot be put back."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self._progress = _progress(iterator)

    def changed(self) -> bool:
        return _progress(self._iterator) != self._progress

    def restore(self) -> None:
        pass


def _progress(value: Any, depth: int = 6) -> object:
    if depth and type(value) is tuple and len(value) < 16:  # zip and map keep their iterators in one.
        return [_progress(each, depth - 1) for each in value]
    if not (depth and isinstance(value, Iterator)):
        return value if type(value) is int else len(value) if type(value) is list else id(value)
    held, position = gc.get_referents(value), operator.length_hint(value, -1)
    if isinstance(value, types.GeneratorType):
        frame = value.gi_frame
        held = [*(each for each in held if isinstance(each, Iterator)), *(frame.f_locals.values() if frame else ())]
        position = frame.f_lasti if frame else -1
    return position, isinstance(value, itertools.count) and repr(value), [_progress(each, depth - 1) for each in held]


def of_tensor(tensor: torch.Tensor, *, on_host: bool) -> list[Snapshot]:
    if inner := inner_tensors(tensor):
        return [snapshot for each in inner.values() for snapshot in of_tensor(each, on_host=on_host)]
    if tensor.is_meta:
        return []
    # A tensor with no elements has no address either, and is the usual start for `out=`.
    has_layout = address_of(tensor) or (tensor.layout == torch.strided and _is_empty_memory(tensor))
    values = Values(tensor, on_host=on_host)
    return [Layout(tensor), values] if has_layout else [values]


def _is_empty_memory(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.numel() and tensor.device.type != "xla"


def of_opaque(value: Any) -> Snapshot | None:
    """Return a snapshot of an object that keeps its state out of sight, if there is a way to take one."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, torch.Generator) or (numpy and isinstance(value, numpy.random.RandomState)):
        return Accessed(value.get_state, value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Accessed(value.getstate, value.setstate)
    if numpy and isinstance(value, numpy.random.Generator):
        return Accessed(lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state"))
    if numpy and isinstance(value, numpy.ndarray) and value.flags.writeable:
        return Accessed(value.copy, partial(numpy.copyto, value))
    if isinstance(value, bytearray | array.array):
        return Accessed(lambda: value[:], partial(value.__setitem__, slice(None)))
    if isinstance(value, io.IOBase):
        with suppress(OSError, ValueError):
            # What is written to a file of the system, such as a log, is meant to stay.
            if isinstance(value, io.BytesIO | io.StringIO) or not value.writable():
                return Accessed(
                    lambda: None if value.closed else value.tell(), lambda at: value.closed or value.seek(at)
                )
        return None
    return Progress(value) if isinstance(value, Iterator) and contents_of(value) is None else None

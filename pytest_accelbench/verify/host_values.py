"""Outputs and state as plain values on the host, which is how they are compared."""

import enum
import numbers
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from .._compat.torch import finish_collective, inner_tensors, is_wrapper_subclass, plain_view, stored_values
from .._util.containers import leaves
from ..backends.base import Backend
from ..state.objects import ATOMS, everything_in
from ..state.tensors import same_bits, writable

_PLAIN = (tuple, enum.Enum, range, slice, torch.dtype, bytearray)


@dataclass(frozen=True)
class Readout:
    """What an object holds, by path."""

    #: Tensors and other arrays, and the numbers in plain containers.
    arrays: dict[str, torch.Tensor] = field(default_factory=dict)
    #: Strings, and the numbers within other objects.
    details: dict[str, object] = field(default_factory=dict)
    #: The name of each type that cannot be compared.
    opaque: dict[str, str] = field(default_factory=dict)
    #: The paths that lead through plain containers alone, to a tensor or a number.
    listed: set[str] = field(default_factory=set)


def read_output(output: object, backend: Backend) -> Readout:
    plain = torch.Tensor | int | float | complex
    found = Readout(listed={path for path, leaf in leaves(output, "output") if isinstance(leaf, plain)})
    for path, leaf in everything_in(output, "output"):
        if isinstance(leaf, torch.Tensor):
            found.arrays[path] = fetched(leaf, backend)
            if leaf.is_nested:
                found.details[f"{path}.shapes"] = [list(each.shape) for each in leaf.unbind()]
        elif path in found.listed:  # A Python float was most likely a float32 scalar.
            found.arrays[path] = torch.tensor(leaf, device="cpu")
        else:
            _add(found, path, leaf)
    return found


def read_state(
    roots: Iterable[tuple[str, object]], backend: Backend, *, trainable: bool, grads: bool, copy: bool
) -> Readout:
    """Read arguments and modules. `trainable` and `grads` say whether such parameters count, and gradients."""
    found = Readout()
    for path, leaf in (each for name, root in roots for each in everything_in(root, name, within=True)):
        if not isinstance(leaf, torch.Tensor):
            _add(found, path, leaf)
            continue
        is_trainable = isinstance(leaf, torch.nn.Parameter) and leaf.requires_grad
        if not leaf.is_meta and (trainable or not is_trainable) and (grads or not path.endswith(".grad")):
            sparse = leaf.layout not in (torch.strided, torch.jagged) and not leaf.is_mkldnn
            found.arrays[path] = fetched(stored_values(leaf) if sparse else writable(leaf), backend, copy=copy)
    return found


def _add(found: Readout, path: str, value: Any) -> None:
    if value is None or isinstance(value, torch.device):
        return
    if (array := _as_tensor(value)) is not None:
        found.arrays[path] = array
    elif type(value) in ATOMS or isinstance(value, (*_PLAIN, numbers.Number)):
        found.details[path] = bytes(value) if isinstance(value, bytearray) else value
    else:
        found.opaque[path] = type(value).__name__


def _as_tensor(value: Any) -> torch.Tensor | None:
    """Return a copy of an array of NumPy, JAX, CuPy and the like."""
    if type(value) in ATOMS or isinstance(value, type | bytearray):
        return None
    with suppress(TypeError, ValueError, RuntimeError, ImportError):
        if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
            import numpy

            return torch.from_numpy(numpy.array(value, order="C"))
    with suppress(TypeError, ValueError, RuntimeError, BufferError):
        if hasattr(type(value), "__dlpack__"):
            return torch.from_dlpack(value).to("cpu", copy=True)  # type: ignore[attr-defined]
    with suppress(TypeError, ValueError, NotImplementedError):
        return torch.tensor(memoryview(value).tolist(), device="cpu")
    return None


def fetched(tensor: torch.Tensor, backend: Backend, *, copy: bool = False) -> torch.Tensor:
    """Return a tensor's values on the host, dense and plain."""
    whole = backend.sharding.whole(tensor)
    finish_collective(whole)
    if whole.is_nested:
        return torch.cat([fetched(each, backend).flatten() for each in whole.detach().unbind()])
    if whole.is_quantized or type(whole).dequantize is not torch.Tensor.dequantize:
        whole = whole.dequantize()
    if is_wrapper_subclass(whole) and (inner := inner_tensors(whole)):
        parts = [fetched(each, backend, copy=copy) for each in inner.values()]
        return parts[0] if len(parts) == 1 else torch.cat([part.flatten().double() for part in parts])
    plain = plain_view(whole)
    return plain.to("cpu", copy=copy) if plain.layout == torch.strided else plain.cpu().to_dense()


@dataclass(frozen=True)
class Write:
    """A value that the call changed. `None` is one that was not there."""

    before: Any
    after: Any


def writes_between(before: Readout, after: Readout) -> dict[str, Write]:
    def same(old: Any, new: Any) -> bool:
        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
            return same_bits(old, new)
        return old is new or (type(old) is type(new) and old == new)

    old: Mapping[str, Any] = before.arrays | before.details
    new: Mapping[str, Any] = after.arrays | after.details
    paths = dict.fromkeys([*new, *old])
    changed = [path for path in paths if not same(old.get(path), new.get(path))]
    kept = {path: after.arrays[path].clone() for path in changed if path in after.arrays}
    return {path: Write(old.get(path), kept.get(path, new.get(path))) for path in changed}

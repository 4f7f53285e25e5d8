"""Record what one call returns, writes and differentiates, as plain values on the host.

A *path* names a value by where it is: `output[1].keys`, `args[0]`, `kwargs['cache']` or `self.running_mean`.
"""

import enum
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from .._compat.torch import finish_collective, inner_tensors, is_wrapper_subclass, plain_view, stored_values
from .._util.containers import leaves
from ..backends.base import Backend
from ..call.step import Call, Step
from ..state.contents import ATOMS
from ..state.objects import modules_in, values_in
from ..state.rewinding import state_holder
from ..state.tensors import same_bits, writable

__tracebackhide__ = True

_SELF = "self"
_COMPARED_BY_EQUALITY = (tuple, enum.Enum, range, slice, torch.dtype, bytearray, numbers.Number)


@dataclass(frozen=True)
class HostValues:
    """What an object holds, by path."""

    #: Tensors and other arrays, and the numbers in plain containers.
    arrays: dict[str, torch.Tensor] = field(default_factory=dict)
    #: Strings, and the numbers within other objects.
    details: dict[str, object] = field(default_factory=dict)
    #: The type name of each value that cannot be compared.
    opaque: dict[str, str] = field(default_factory=dict)
    #: The paths that lead to a tensor or a number through plain containers alone.
    listed: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Write:
    """A value that the call changed. `None` means that the value was absent."""

    before: Any
    after: Any


@dataclass(frozen=True)
class Effects:
    """Everything about one call that a check compares."""

    output: HostValues
    grads: dict[str, torch.Tensor]
    writes: dict[str, Write]
    #: The paths of the tensors and numbers in the arguments and the module, before the call.
    paths: frozenset[str]
    #: The shapes of the module's buffers, in order.
    buffers: dict[str, torch.Size]
    #: The paths of the written tensors, if the call returns those and nothing else.
    in_place: frozenset[str]
    #: The inputs in which a fused kernel may store a gradient: those that require grad, if autograd saw no write.
    donated: frozenset[str]
    #: The parameter name for each argument's path, such as `x` for `args[0]`.
    argument_names: dict[str, str]
    #: The next three are copied from `Call`.
    inputs: list[str]
    parameters: dict[str, torch.Tensor]
    differentiable: frozenset[str]

    def display_name(self, path: str) -> str:
        """Return a path as messages show it, such as `cache.keys` for `args[1].keys`."""
        start = max((start for start in self.argument_names if path.startswith(start)), key=len, default="")
        return self.argument_names.get(start, "") + path.removeprefix(start)

    def overwritten_zeros(self) -> dict[str, torch.Tensor]:
        """Return what the call left in each tensor that was all zeros before it."""

        def was_zero(write: Write) -> bool:
            before, after = write.before, write.after
            if not (isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor)):
                return False
            return before.shape == after.shape and not before.bool().any()

        return {path: write.after for path, write in self.writes.items() if was_zero(write)}


def is_in_module(path: str) -> bool:
    """Tell whether a path leads into the measured module or object, and not into an argument."""
    return path.startswith(_SELF)


def _roots_of(step: Step) -> list[tuple[str, object]]:
    inputs = step.inputs
    args = [(f"args[{position}]", arg) for position, arg in enumerate(inputs.args)]
    return [(_SELF, state_holder(step.fn)), *args, *((f"kwargs[{name!r}]", arg) for name, arg in inputs.kwargs.items())]


def tensors_of(step: Step) -> dict[str, torch.Tensor]:
    """Return the tensors in the arguments and the module, by path."""
    found = (each for name, root in _roots_of(step) for each in values_in(root, name, as_object=True))
    return {path: leaf for path, leaf in found if isinstance(leaf, torch.Tensor)}


def observe(step: Step, make_call: Callable[[], Call], *, trainable: bool) -> tuple[Call, Effects]:
    """Make a call and record its effects. Without `trainable`, writes to trainable parameters are left out."""
    backend, inputs = step.mode.backend, step.inputs

    def state(*, copy: bool) -> HostValues:
        with backend.meter.unseen():
            return _read_state(_roots_of(step), backend, trainable=trainable, grads=not step.mode.backward, copy=copy)

    before, given = state(copy=True), tensors_of(step)
    own = {id(buffer) for _, module in modules_in(step.fn) for buffer in module.buffers()}
    buffers = {path: tensor.shape for path, tensor in given.items() if id(tensor) in own and is_in_module(path)}
    call = make_call()
    writes = _writes_between(before, state(copy=False))
    with backend.meter.unseen():
        output = _read_output(call.output, backend)
        grads = {name: _to_host(grad, backend) for name, grad in call.grads.items()}
    tensors, returned = tensors_of(step), set(call.returned.values())
    in_place = {path for path in writes if id(tensors.get(path)) in returned}
    if returned - {id(tensors[path]) for path in in_place}:
        in_place = set()
    donated = {path for path, tensor in given.items() if tensor.requires_grad and not inputs.writes_leaves}
    names = {f"args[{position}]": inputs.name_of(position) for position in range(len(inputs.args))}
    names |= {f"kwargs[{name!r}]": name for name in inputs.kwargs}
    return call, Effects(
        output=output,
        grads=grads,
        writes=writes,
        paths=frozenset([*before.arrays, *before.details]),
        buffers=buffers,
        in_place=frozenset(in_place),
        donated=frozenset(donated if step.mode.backward else ()),
        argument_names=names,
        inputs=call.inputs,
        parameters=call.parameters,
        differentiable=call.differentiable,
    )


def last_of(calls: int, make_call: Callable[[], Call]) -> Call:
    for _ in range(calls - 1):
        make_call()
    return make_call()


def _unpacked(
    root: object, path: str, *, as_object: bool = False, above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield as `values_in` does, and look into dict views and NumPy's arrays of objects, strings and records."""
    numpy = sys.modules.get("numpy")
    for where, leaf in values_in(root, path, as_object=as_object):
        is_array = numpy and isinstance(leaf, numpy.ndarray) and leaf.dtype.kind not in "biufc"
        if (is_array or isinstance(leaf, MappingView)) and id(leaf) not in above:
            items = leaf.tolist() if is_array else list(leaf)
            yield from _unpacked(items, where, as_object=as_object, above=(*above, id(leaf)))
        else:
            yield where, leaf


def _read_output(output: object, backend: Backend) -> HostValues:
    plain = torch.Tensor | int | float | complex
    found = HostValues(listed={path for path, leaf in leaves(output, "output") if isinstance(leaf, plain)})
    for path, leaf in _unpacked(output, "output"):
        if isinstance(leaf, torch.Tensor):
            found.arrays[path] = _to_host(leaf, backend)
            if leaf.is_nested:
                found.details[f"{path}.shapes"] = [list(each.shape) for each in leaf.unbind()]
        elif path in found.listed:  # A Python float was most likely a float32 scalar.
            found.arrays[path] = torch.tensor(leaf, device="cpu")
        else:
            _add(found, path, leaf)
    return found


def _read_state(
    roots: Iterable[tuple[str, object]], backend: Backend, *, trainable: bool, grads: bool, copy: bool
) -> HostValues:
    """Read arguments and modules. `trainable` includes trainable parameters, and `grads` includes gradients."""
    found = HostValues()
    for path, leaf in (each for name, root in roots for each in _unpacked(root, name, as_object=True)):
        if not isinstance(leaf, torch.Tensor):
            _add(found, path, leaf)
            continue
        is_trainable = isinstance(leaf, torch.nn.Parameter) and leaf.requires_grad
        if not leaf.is_meta and (trainable or not is_trainable) and (grads or not path.endswith(".grad")):
            sparse = leaf.layout not in (torch.strided, torch.jagged) and not leaf.is_mkldnn
            found.arrays[path] = _to_host(stored_values(leaf) if sparse else writable(leaf), backend, copy=copy)
    return found


def _add(found: HostValues, path: str, value: Any) -> None:
    if value is None or isinstance(value, torch.device):
        return
    if (array := _as_tensor(value)) is not None:
        found.arrays[path] = array
    elif type(value) in ATOMS or isinstance(value, _COMPARED_BY_EQUALITY):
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


def _to_host(tensor: torch.Tensor, backend: Backend, *, copy: bool = False) -> torch.Tensor:
    """Return a tensor's values as an ordinary dense tensor on the host."""
    whole = backend.sharding.whole(tensor)
    finish_collective(whole)
    if whole.is_nested:
        return torch.cat([_to_host(each, backend).flatten() for each in whole.detach().unbind()])
    if whole.is_quantized or type(whole).dequantize is not torch.Tensor.dequantize:
        whole = whole.dequantize()
    if is_wrapper_subclass(whole) and (inner := inner_tensors(whole)):
        parts = [_to_host(each, backend, copy=copy) for each in inner.values()]
        return parts[0] if len(parts) == 1 else torch.cat([part.flatten().double() for part in parts])
    plain = plain_view(whole)
    return plain.to("cpu", copy=copy) if plain.layout == torch.strided else plain.cpu().to_dense()


def _writes_between(before: HostValues, after: HostValues) -> dict[str, Write]:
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

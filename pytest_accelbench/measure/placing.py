"""Take modules and tensors to a device and dtype, leaving the originals as they are."""

import copy
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from .._util.containers import leaves, map_leaves
from ..errors import AccelError

__tracebackhide__ = True

T = TypeVar("T")


def tensors_in(value: object, path: str = "") -> dict[str, torch.Tensor]:
    return {where: leaf for where, leaf in leaves(value, path) if isinstance(leaf, torch.Tensor)}


def modules_in(value: object, path: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield the modules in `value`, looking into containers, bound methods and partials."""
    for where, leaf in leaves(value, path):
        if isinstance(leaf, torch.nn.Module):
            yield where, leaf
        elif inspect.ismethod(leaf) and isinstance(leaf.__self__, torch.nn.Module):
            yield where, leaf.__self__
        elif isinstance(leaf, functools.partial):
            yield from modules_in(leaf.func, where)
            yield from modules_in(leaf.args, f"{where}args")
            yield from modules_in(leaf.keywords, f"{where}keywords")


def state_of(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


class Placer:
    """Places one call's function and inputs. What they share, such as tied weights, stays shared.

    `None` keeps the device or the dtype. With `always_copy`, the result shares nothing with the original.
    """

    def __init__(self, device: torch.device | None, dtype: torch.dtype | None, *, always_copy: bool = False) -> None:
        self._device = device
        self._dtype = dtype
        self._always_copy = always_copy
        self._memo: dict[int, Any] = {}
        self._originals: list[object] = []  # Alive, so that their ids are not reused.

    def __call__(self, value: T) -> T:
        placed: T = map_leaves(self._leaf, value)
        return placed

    def placed(self, original: torch.Tensor) -> torch.Tensor:
        """Return what a tensor became."""
        placed: torch.Tensor = self._memo.get(id(original), original)
        return placed

    def _leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self._tensor(leaf)
        if isinstance(leaf, torch.nn.Module):
            return self._module(leaf)
        if inspect.ismethod(leaf) and isinstance(leaf.__self__, torch.nn.Module):
            return types.MethodType(leaf.__func__, self._module(leaf.__self__))
        if type(leaf) is functools.partial:
            return functools.partial(self._leaf(leaf.func), *self(leaf.args), **self(leaf.keywords))
        return leaf

    def _target(self, tensor: torch.Tensor) -> tuple[torch.device, torch.dtype]:
        dtype = self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype
        return self._device or tensor.device, dtype

    def _stays(self, tensor: torch.Tensor) -> bool:
        return not self._always_copy and self._target(tensor) == (tensor.device, tensor.dtype)

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = getattr(tensor, "global_tensor", tensor)  # What torch_xla's mark_sharding returns wraps it.
        if self._stays(tensor):
            return tensor
        if id(tensor) not in self._memo:
            device, dtype = self._target(tensor)
            # Casting first keeps the wider copy off the device.
            moved = tensor.detach().to(dtype, copy=self._always_copy).to(device)
            if isinstance(tensor, torch.nn.Parameter):
                moved = torch.nn.Parameter(moved, requires_grad=False)
            self._memo[id(tensor)] = moved.requires_grad_(tensor.requires_grad)
            self._originals.append(tensor)
        return self.placed(tensor)

    def _module(self, module: torch.nn.Module) -> torch.nn.Module:
        state = state_of(module)
        if any(torch.nn.parameter.is_lazy(tensor) for tensor in state):
            raise AccelError(f"{type(module).__name__} has lazy parameters. Call it once before measuring it.")
        if all(self._stays(tensor) for tensor in state) and not self._always_copy:
            return module
        for tensor in state:  # deepcopy takes these from the memo, so no full copy is ever made.
            self._tensor(tensor)
        self._originals.append(module)
        try:
            return copy.deepcopy(module, self._memo)
        except (TypeError, RuntimeError) as error:
            raise AccelError(
                f"{type(module).__name__} has to be copied to be placed, and cannot be ({error}). "
                "Make it with accelbench.build(), which needs no copy."
            ) from None


def move_in_place(module: torch.nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Place a module as `Module.to` does, but keep tied weights tied on every device."""
    slots = [
        (owner, name, id(tensor))
        for owner in module.modules()
        for name, tensor in owner.named_parameters(recurse=False, remove_duplicate=False)
    ]
    module.to(dtype=dtype).to(device)
    first: dict[int, torch.nn.Parameter] = {}
    for owner, name, identity in slots:
        if (parameter := first.setdefault(identity, getattr(owner, name))) is not getattr(owner, name):
            setattr(owner, name, parameter)

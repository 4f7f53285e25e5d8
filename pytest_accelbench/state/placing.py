"""Take whatever holds tensors to a device and dtype, leaving the originals as they are."""

import copy
import functools
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel

from .._compat.torch import apply_to_state, version_of
from .._util.containers import leaves
from ..errors import AccelError
from .copying import Copier, holders
from .objects import Node, everything_in, walk
from .tensors import Converter, address_of, dressed_as, overlap

__tracebackhide__ = True

T = TypeVar("T")
ModuleT = TypeVar("ModuleT", bound=torch.nn.Module)


def is_module(value: object) -> bool:
    return isinstance(value, torch.nn.Module)


def listed_tensors(value: object) -> list[torch.Tensor]:
    """Return the tensors in plain containers. It is quick enough for a timed call."""
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def tensor_paths(value: object, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors in any object but a module, once for each place that holds them."""
    return ((where, leaf) for where, leaf in everything_in(value, path, is_module) if isinstance(leaf, torch.Tensor))


def modules_in(value: object, path: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield the outermost modules in any object."""
    return ((node.path, node.value) for node in walk(value, path, is_module) if is_module(node.value))


def state_of(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


class Placer:
    """Places one call's function and inputs. What they share, such as tied weights, stays shared.

    `None` keeps the device or the dtype. With `always_copy`, the result shares no tensor with the original.
    """

    def __init__(
        self, device: torch.device | None, dtype: torch.dtype | None, *, always_copy: bool = False, lazy: bool = False
    ) -> None:
        self._device = device
        self._dtype = dtype
        self._always_copy = always_copy
        self._lazy = lazy
        self._made: dict[int, Any] = {}
        self._tensors: list[torch.Tensor] = []
        self._originals: list[object] = []  # Alive, so that their ids are not reused.

    def __call__(self, value: T) -> T:
        nodes = walk(value)
        _refuse_lazy_parameters(nodes)
        # What torch_xla's mark_sharding returns wraps the tensor.
        tensors = {
            id(node.value): getattr(node.value, "global_tensor", node.value)
            for node in nodes
            if isinstance(node.value, torch.Tensor)
        }
        counters = _step_counters(nodes)
        convert = Converter(tensors.values(), self._device, self._dtype, lazy=self._lazy)
        for identity, tensor in tensors.items():
            if identity in counters:
                if self._always_copy:
                    self._made[identity] = tensor.clone()
            elif self._always_copy or convert.changes(tensor):
                self._made[identity] = dressed_as(tensor, convert(tensor), requires_grad=tensor.requires_grad)
            elif identity != id(tensor):
                self._made[identity] = tensor
        if not self._made:
            return value
        self._originals.append(nodes)
        self._tensors += tensors.values()
        chosen = _with_parts_of_modules(nodes, holders(nodes, (n.value for n in nodes if id(n.value) in self._made)))
        try:
            placed: T = self._copied(value, nodes, chosen)
        except (TypeError, RuntimeError) as error:
            raise AccelError(
                f"An argument or module has to be copied to be placed, and cannot be ({error}). Make a module with "
                "accelbench.build(), and other tensors on the `device` fixture in `precision.dtype`."
            ) from None
        return placed

    def placed(self, original: torch.Tensor) -> torch.Tensor:
        """Return what a tensor became."""
        placed: torch.Tensor = self._made.get(id(original), original)
        return placed

    @contextmanager
    def separated_views_unwritten(self) -> Iterator[None]:
        """Fail if the block writes to a tensor that had memory in common with another, and no longer has."""
        versions = [version_of(self.placed(tensor)) for tensor in self._tensors]
        yield
        pairs = zip(self._tensors, versions, strict=True)
        for written in (tensor for tensor, version in pairs if version_of(self.placed(tensor)) != version):
            address = address_of(self.placed(written))
            apart = (each for each in self._tensors if not address or address_of(self.placed(each)) != address)
            if any(each is not written and overlap(written, each) for each in apart):
                raise AccelError(
                    "The call writes to a view of another of its tensors, and placing has to separate the two: "
                    "their dtypes differ, or the device has no strides. Take the view inside the call."
                )

    def _copied(self, value: Any, nodes: list[Node], chosen: set[int]) -> Any:
        # These two keep their parameters in C++ as well, so they have to copy themselves.
        for module in (node.value for node in nodes if id(node.value) in chosen):
            if isinstance(module, torch.jit.ScriptModule) and id(module) not in self._made:
                twin = copy.deepcopy(module)
                _move_state(twin, self._device, self._dtype, lazy=self._lazy)
                pairs = zip((*module.modules(), *state_of(module)), (*twin.modules(), *state_of(twin)), strict=True)
                self._made |= {id(old): new for old, new in pairs}
        others = [node for node in nodes if not isinstance(node.value, torch.jit.ScriptModule)]
        placed = Copier(others, chosen, self._made)(value)
        for node in nodes:
            if isinstance(node.value, DistributedDataParallel) and id(node.value) in chosen:
                twin = self._made[id(node.value)]
                twin.__setstate__(twin.__getstate__())
        return placed


def _refuse_lazy_parameters(nodes: list[Node]) -> None:
    for module in (node.value for node in nodes if is_module(node.value)):
        if any(map(torch.nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
            raise AccelError(f"{type(module).__name__} has lazy parameters. Call it once before measuring it.")


def _step_counters(nodes: list[Node]) -> set[int]:
    """Return the ids of optimizers' step counts, which torch keeps in float32 on the host."""
    optimizers = [node.value for node in nodes if isinstance(node.value, torch.optim.Optimizer)]
    steps = [state.get("step") for optimizer in optimizers for state in optimizer.state.values()]
    on_host = not any(group.get("fused") or group.get("capturable") for o in optimizers for group in o.param_groups)
    return {id(step) for step in steps} if on_host else set()


def _with_parts_of_modules(nodes: list[Node], chosen: set[int]) -> set[int]:
    """Add the submodules and tables of the chosen modules, so that `train()` on a copy leaves the original alone."""
    by_id = {id(node.value): node for node in nodes}
    parts = torch.nn.Module, dict, list, set, types.MethodType, functools.partial
    pending = [by_id[identity].value for identity in chosen if is_module(by_id[identity].value)]
    seen = set(map(id, pending))
    while pending:
        for _, member in by_id[id(pending.pop())].members:
            if isinstance(member, parts) and id(member) not in seen:
                seen.add(id(member))
                pending.append(member)
    return holders(nodes, (by_id[identity].value for identity in chosen | seen))


def _move_state(module: torch.nn.Module, device: torch.device | None, dtype: torch.dtype | None, *, lazy: bool) -> None:
    """Move parameters and buffers as `Module.to` does, one at a time, and keep ties and attributes."""
    slots = [
        (owner, name, tensor)
        for owner in module.modules()
        for members in (owner.named_parameters, owner.named_buffers)
        for name, tensor in members(recurse=False, remove_duplicate=False)
    ]
    convert = Converter(state_of(module), device, dtype, lazy=lazy)
    apply_to_state(module, lambda tensor: convert(tensor) if convert.changes(tensor) else tensor)
    moved: dict[int, torch.Tensor] = {}
    for owner, name, before in slots:
        if (now := getattr(owner, name)) is not before:
            if id(before) not in moved:
                moved[id(before)] = dressed_as(before, now.detach(), requires_grad=before.requires_grad)
            setattr(owner, name, moved[id(before)])


def placed_in_place(module: ModuleT, device: torch.device, dtype: torch.dtype | None, *, lazy: bool) -> ModuleT:
    """Place a module that nothing else uses, with no second copy of its weights."""
    if any(map(torch.nn.parameter.is_lazy, state_of(module))):
        return module.to(dtype=dtype).to(device)
    _move_state(module, device, dtype, lazy=lazy)
    return Placer(device, dtype, lazy=lazy)(module)  # For tensors that are neither parameters nor buffers.

"""Save the state of modules under FSDP, which swaps and frees their parameters itself."""

import operator
from collections.abc import Iterator
from typing import Any

import torch

from .._compat.torch import inner_tensors, is_fully_sharded
from .contents import Contents, fill
from .objects import Node, is_module, walk
from .snapshots import Bindings, Gradient, Snapshot
from .tensors import address_of, independent_copy, same_bits

_MODULE_TABLES = frozenset(name for name, value in vars(torch.nn.Module()).items() if isinstance(value, dict | set))


def hides_attributes(value: object) -> bool:
    """Tell whether FSDP rewrites a module's attributes, so that only some can be restored. `fully_shard` does not."""
    return is_fully_sharded(value) and not _can_reshard(value)


def _can_reshard(value: object) -> bool:
    return is_fully_sharded(value) and hasattr(type(value), "reshard")


class Shard:
    """This rank's values of a tensor. They are looked up anew each time, since FSDP may move them."""

    def __init__(self, tensor: torch.Tensor, *, on_host: bool) -> None:
        self._tensor = tensor
        self._values = [
            independent_copy(part, on_host=on_host) if address_of(part) else None for part in self._local_parts()
        ]

    def _local_parts(self) -> list[torch.Tensor]:
        return [part.data for part in inner_tensors(self._tensor).values() or (self._tensor,)]

    def _pairs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for part, values in zip(self._local_parts(), self._values, strict=True):
            if values is not None and address_of(part) and part.shape == values.shape:  # It has not been freed.
                yield part, values

    def changed(self) -> bool:
        return not all(same_bits(part.to(values.device), values) for part, values in self._pairs())

    def restore(self) -> None:
        for part, values in self._pairs():
            part.copy_(values)


class Resharding:
    """Which parameters a module shows. After a forward pass alone, FSDP leaves the gathered ones in place."""

    def __init__(self, module: Any) -> None:
        self._module, self._parameters = module, list(module.parameters())

    def changed(self) -> bool:
        return not all(map(operator.is_, self._module.parameters(), self._parameters))

    def restore(self) -> None:
        self._module.reshard()


class PlainAttributes(Bindings):
    """The attributes of a module inside `FullyShardedDataParallel`, other than the tensors and tables that it swaps."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        super().__init__(module)

    def _now(self) -> Contents:
        return Contents(attributes=_plain_attributes(self._module))

    def restore(self) -> None:
        plain = _plain_attributes(self._module)
        others = {name: value for name, value in vars(self._module).items() if name not in plain}
        fill(self._module, Contents(attributes=others | self._contents.attributes))


def _plain_attributes(module: torch.nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if not (name in _MODULE_TABLES or isinstance(value, torch.Tensor | torch.nn.Module))
    }


class ShardedObjects:
    """The objects among some nodes that FSDP manages, and that need other snapshots than the usual ones, or none."""

    def __init__(self, nodes: list[Node]) -> None:
        #: The submodules, tensors and plain attributes of modules that `walk` did not look into.
        self.hidden: list[Node] = []
        self._tensors: set[int] = set()
        self._with_gradient: set[int] = set()
        self._tables: set[int] = set()
        self._wrapped: set[int] = set()
        for node in (node for node in nodes if is_fully_sharded(node.value)):
            module = node.value
            self._tensors.update(map(id, module.parameters()))
            if hides_attributes(module):
                self._tensors.update(map(id, module.buffers()))
                for name, inner in module.named_modules():
                    if not is_fully_sharded(inner):
                        self._wrapped.add(id(inner))
                        for key, value in _plain_attributes(inner).items():
                            self.hidden += walk(value, f"{node.path}.{name}.{key}", is_module)
                named = (*module.named_modules(), *module.named_parameters(), *module.named_buffers())
                self.hidden += [Node(f"{node.path}.{name}", each, None, []) for name, each in named if name]
            else:
                self._with_gradient.update(map(id, module.parameters()))
                # FSDP swaps the entries of the first, and adds to the others when it is first called.
                attributes = (each for inner in module.modules() for each in vars(inner).items())
                self._tables.update(id(table) for name, table in attributes if name.endswith(("_parameters", "_hooks")))

    def manages(self, value: object) -> bool:
        return id(value) in self._tensors or id(value) in self._tables or id(value) in self._wrapped

    def snapshots_of(self, value: Any, *, grads: bool, weights: bool, on_host: bool) -> list[Snapshot]:
        """Take the snapshots that FSDP's objects get. The keywords are those of `SavedState`."""
        found: list[Snapshot] = [Resharding(value)] if _can_reshard(value) else []
        if id(value) in self._wrapped:
            found.append(PlainAttributes(value))
        if id(value) in self._tensors and (weights or not isinstance(value, torch.nn.Parameter)):
            found.append(Shard(value, on_host=on_host))
        if grads and id(value) in self._with_gradient:
            found.append(Gradient(value))
        return found

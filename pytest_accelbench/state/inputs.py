"""The arguments of each call, and the tensors in them that gradients flow to."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from ..errors import AccelError
from .copying import replacing
from .objects import Node, walk
from .placing import listed_tensors, tensor_paths
from .tensors import address_of, alias_of, dressed_as

__tracebackhide__ = True

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


def made_by(setup: Callable[[], Any], given: Arguments) -> Arguments:
    """Call `setup`, which returns the arguments, or `None` to keep the given ones."""
    made = setup()
    if made is None:
        return given
    if given[0] or given[1]:
        raise AccelError("setup= returns the arguments, so pass none to accelbench().")
    match made:
        case (tuple() | list() as args, Mapping() as kwargs):
            return tuple(args), kwargs
    raise AccelError(f"setup= must return (args, kwargs), such as ((x,), {{}}), not {type(made).__name__}.")


def _owns_weights(value: object) -> bool:
    return isinstance(value, torch.nn.Module | torch.optim.Optimizer)


def _nodes(value: object, path: str = "") -> list[Node]:
    return walk(value, path, _owns_weights)


class Inputs:
    """`fresh` makes the arguments of each later call. With `apart`, no tensor object is shared with another caller."""

    def __init__(
        self,
        fn: Callable[..., Any],
        placed: Arguments,
        fresh: Callable[[], Arguments] | None = None,
        *,
        differentiate: bool,
        apart: bool = False,
    ) -> None:
        self.fresh = fresh
        self._names = _positional_names(fn)
        self._weights = {id(node.value) for node in walk(fn) if isinstance(node.value, torch.nn.Parameter)}
        self._differentiate = differentiate
        self._apart = apart
        self.writes_leaves = False
        self._adopt(placed)

    def _adopt(self, placed: Arguments) -> None:
        self.placed = placed
        nodes = _nodes(placed)
        tensors = [node.value for node in nodes if isinstance(node.value, torch.Tensor)]
        owners = [node.value for node in nodes if _owns_weights(node.value)]
        # A module's parameter has to stay the object that it is, and a gradient is no input.
        left = self._weights | {id(each.value) for each in walk(owners) if isinstance(each.value, torch.nn.Parameter)}
        left |= {id(tensor.grad) for tensor in tensors if tensor.is_leaf}
        wanted = _differentiated(placed, tensors) if self._differentiate else set()
        sources = [tensor for tensor in tensors if id(tensor) not in left]
        aliases = {
            id(source): alias_of(source, requires_grad=id(source) in wanted)
            for source in sources
            if self._differentiate or self._apart or source.requires_grad
        }
        #: The input tensors. They share memory with the user's, but not the gradients that flow to them.
        self.leaves: list[torch.Tensor] = [aliases.get(id(source), source) for source in sources]
        self.detached: Arguments = replacing(placed, nodes, aliases)
        self._build()

    def renew(self) -> None:
        if self.fresh:
            self._adopt(self.fresh())
        elif self.writes_leaves:
            self._build()

    def _build(self) -> None:
        self.args, self.kwargs = self.detached
        if self.writes_leaves:
            stand_ins = {id(leaf): _stand_in(leaf) for leaf in self.leaves if leaf.requires_grad}
            self.args, self.kwargs = replacing(self.detached, _nodes(self.detached), stand_ins)

    def allow_writes(self) -> None:
        """Give the call stand-ins for the leaves, since autograd refuses to change a leaf in place."""
        self.writes_leaves = True
        self._build()

    def by_name(self, arguments: Arguments) -> dict[str, Any]:
        """Return arguments under the names that the function receives them by."""
        args, kwargs = arguments
        return {**{self.name_of(position): arg for position, arg in enumerate(args)}, **kwargs}

    def name_of(self, position: int) -> str:
        return self._names[position] if position < len(self._names) else f"args[{position}]"

    def named_leaves(self) -> dict[str, torch.Tensor]:
        paths: dict[int, str] = {}
        for name, value in self.by_name(self.detached).items():
            for path, tensor in tensor_paths(value, name):
                paths.setdefault(id(tensor), path)
        return {paths[id(leaf)]: leaf for leaf in self.leaves}


def _positional_names(fn: Callable[..., Any]) -> list[str]:
    with suppress(TypeError, ValueError):  # Built-in functions have no signature.
        parameters = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters
        return [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return []


def _differentiated(placed: Arguments, tensors: list[torch.Tensor]) -> set[int]:
    """Choose among the tensors in plain containers, or else among all. One that requires grad is always chosen."""

    def floating(some: list[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor for tensor in some if tensor.is_floating_point() or tensor.is_complex()]

    candidates = floating(listed_tensors(placed)) or floating(tensors)
    chosen = [] if any(tensor.requires_grad for tensor in candidates) else candidates
    return {id(tensor) for tensor in (*chosen, *(tensor for tensor in tensors if tensor.requires_grad))}


def _stand_in(leaf: torch.Tensor) -> torch.Tensor:
    """Return a tensor that may be written to, and whose gradient goes to `leaf`."""
    with torch.enable_grad():
        if address_of(leaf) is None or 0 in leaf.stride():
            return leaf.clone()
        # It lies in the same memory, so what is written shows in the other views of it.
        return dressed_as(leaf, leaf.data, requires_grad=False).copy_(leaf)

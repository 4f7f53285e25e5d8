"""The arguments of each call, and the tensors in them that gradients flow to."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from ..errors import AccelError
from .copying import replacing
from .objects import Node, listed_tensors, tensor_paths, walk
from .tensors import address_of, alias_of, is_leaf, leaf_like

__tracebackhide__ = True

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


def arguments_from_setup(setup: Callable[[], Any], given: Arguments) -> Arguments:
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


def _walk_outside_weights(value: object, path: str = "") -> list[Node]:
    return walk(value, path, _owns_weights)


class Inputs:
    """The arguments that a function is called with, in three forms.

    `placed` is what the test gave, on the case's device. In `detached`, tensors are replaced by aliases where needed,
    so that no gradient reaches the user's own. `args` and `kwargs` are what a call receives: the same as `detached`,
    unless the function writes in place to a tensor that requires grad (see `allow_writes`).

    Args:
        fresh: Makes the placed arguments of each later call, from `using(setup=...)`.
        differentiate: Make the floating inputs require grad.
        apart: Alias every tensor, so that no tensor object is shared with another implementation.
    """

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
        #: The function writes in place to an input that requires grad.
        self.writes_leaves = False
        self._set_arguments(placed)

    def _set_arguments(self, placed: Arguments) -> None:
        self.placed = placed
        nodes = _walk_outside_weights(placed)
        tensors = [node.value for node in nodes if isinstance(node.value, torch.Tensor)]
        owners = [node.value for node in nodes if _owns_weights(node.value)]
        # Parameters must keep their identity, and gradients are not inputs.
        excluded = self._weights | {
            id(each.value) for each in walk(owners) if isinstance(each.value, torch.nn.Parameter)
        }
        excluded |= {id(tensor.grad) for tensor in tensors if is_leaf(tensor)}
        wanted = _differentiated(placed, tensors) if self._differentiate else set()
        sources = [tensor for tensor in tensors if id(tensor) not in excluded]
        aliases = {
            id(source): alias_of(source, requires_grad=id(source) in wanted)
            for source in sources
            if self._differentiate or self._apart or source.requires_grad
        }
        #: The input tensors. They share memory with the user's, but not the gradients that flow to them.
        self.leaves: list[torch.Tensor] = [aliases.get(id(source), source) for source in sources]
        self.detached: Arguments = replacing(placed, nodes, aliases)
        self._update_call_arguments()

    def renew(self) -> None:
        """Prepare `args` and `kwargs` for another call."""
        if self.fresh:
            self._set_arguments(self.fresh())
        elif self.writes_leaves:
            self._update_call_arguments()

    def _update_call_arguments(self) -> None:
        self.args, self.kwargs = self.detached
        if self.writes_leaves:
            aliases = {id(leaf): _writable_alias(leaf) for leaf in self.leaves if leaf.requires_grad}
            self.args, self.kwargs = replacing(self.detached, _walk_outside_weights(self.detached), aliases)

    def allow_writes(self) -> None:
        """Pass non-leaf aliases of the inputs from now on, since autograd refuses in-place writes to a leaf."""
        self.writes_leaves = True
        self._update_call_arguments()

    def by_name(self, arguments: Arguments) -> dict[str, Any]:
        """Return arguments under the names that the function receives them by."""
        args, kwargs = arguments
        return {**{self.name_of(position): arg for position, arg in enumerate(args)}, **kwargs}

    def name_of(self, position: int) -> str:
        return self._names[position] if position < len(self._names) else f"args[{position}]"

    def named_leaves(self) -> dict[str, torch.Tensor]:
        """Return the input tensors by path, such as `batch['ids']`."""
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
    """Return the ids of the inputs that get a gradient.

    The candidates are the floating tensors in plain containers, or failing that all floating tensors. All candidates
    are chosen unless one of them requires grad. A tensor that requires grad is always chosen.
    """

    def floating(some: list[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor for tensor in some if tensor.is_floating_point() or tensor.is_complex()]

    candidates = floating(listed_tensors(placed)) or floating(tensors)
    chosen = [] if any(tensor.requires_grad for tensor in candidates) else candidates
    return {id(tensor) for tensor in (*chosen, *(tensor for tensor in tensors if tensor.requires_grad))}


def _writable_alias(leaf: torch.Tensor) -> torch.Tensor:
    """Return a tensor that may be written to, and whose gradient goes to `leaf`."""
    with torch.enable_grad():
        if address_of(leaf) is None or 0 in leaf.stride():
            return leaf.clone()
        # The alias shares the leaf's memory, so a write shows in the leaf's other views.
        return leaf_like(leaf, leaf.data, requires_grad=False).copy_(leaf)

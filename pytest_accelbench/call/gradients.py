"""The two ends of a backward pass: the upstream gradients that it starts from, and the leaves that it writes to."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.torch import stored_values
from .._util import patching
from ..backends.base import Backend
from ..errors import AccelError
from ..state.inputs import Inputs
from ..state.objects import listed_tensors, modules_in, walk
from ..state.tensors import is_leaf

__tracebackhide__ = True


def random_gradient(root: torch.Tensor, number: int, backend: Backend, *, unit_scalar: bool = True) -> torch.Tensor:
    """Return a random upstream gradient for an output, seeded by `number`. Ones would give softmax a zero gradient.

    With `unit_scalar`, a scalar output gets 1, as a loss does.
    """
    generator = torch.Generator().manual_seed(1000 + number)

    def random(like: torch.Tensor) -> torch.Tensor:
        # Rounded to bfloat16, so that the values are the same at every precision.
        values = torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu").bfloat16().float()
        if like.ndim:
            return values
        return torch.ones_like(values) if unit_scalar else values.sigmoid().bfloat16().float() - 1.5

    with backend.meter.unseen():
        if root.is_nested or root.layout != torch.strided:
            gradient = root.detach().clone()
            values = gradient.values() if root.is_nested else stored_values(gradient)
            values.copy_(random(values))
            return gradient
        if root.is_complex() and (root.ndim or not unit_scalar):
            return backend.sharding.like(torch.complex(random(root), random(root)), root)
        return backend.sharding.like(random(root), root)


class UpstreamGradients:
    """The gradients that every backward pass starts from. Each pass gets copies, since some kernels overwrite them."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        #: By each root's position and shape.
        self._originals: dict[tuple[int, object], torch.Tensor] = {}

    def copies_for(self, roots: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return a gradient for each root. New ones are drawn only when the roots' shapes change."""
        keys = [(position, _comparable_shape(root)) for position, root in enumerate(roots)]
        if keys != list(self._originals):
            self._originals = {
                key: random_gradient(root, key[0], self._backend) for key, root in zip(keys, roots, strict=True)
            }
        return [_copy_for(root, gradient) for root, gradient in zip(roots, self._originals.values(), strict=True)]

    def copies(self) -> list[torch.Tensor]:
        """Return the gradients for a forward pass that has yet to run. Pass them through `fitted_to` once it has."""
        return [gradient.clone() for gradient in self._originals.values()]


def fitted_to(roots: list[torch.Tensor], gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    """Adapt gradients that were made for an earlier call's roots. This runs in the timed call, so it rarely copies."""
    if not any(root.is_nested for root in roots) and [root.shape for root in roots] == [g.shape for g in gradients]:
        return gradients
    if list(map(_comparable_shape, roots)) != list(map(_comparable_shape, gradients)):
        raise AccelError("The output's shape changes between calls. Reduce it with using(loss=...).")
    pairs = zip(roots, gradients, strict=True)
    return [_copy_for(root, gradient) if _has_other_offsets(root, gradient) else gradient for root, gradient in pairs]


def _comparable_shape(tensor: torch.Tensor) -> object:
    # A nested tensor's own shape is symbolic, or is missing.
    return ("nested", tensor.size(0), tensor.numel()) if tensor.is_nested else tensor.shape


def _has_other_offsets(root: torch.Tensor, gradient: torch.Tensor) -> bool:
    # The gradient of a jagged tensor must share its offsets tensor. The shapes are equal only if it does.
    return root.layout == torch.jagged and root.shape != gradient.shape


def _copy_for(root: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    if not _has_other_offsets(root, gradient):
        return gradient.clone()
    fitted = torch.empty_like(root.detach())
    fitted.values().copy_(gradient.values())
    return fitted


class GradientLeaves:
    """The tensors whose `.grad` a backward pass writes: inputs, parameters, and weights that a closure captures.

    Their gradients are cleared before each call, so that none accumulate, and the user's own are restored at the end.
    """

    def __init__(self, fn: Callable[..., Any], inputs: Inputs) -> None:
        self._inputs = inputs
        self._declared = _named_parameters(fn, inputs)
        #: By name. Those that only `discover` finds are `captured[0]` and so on.
        self.parameters = self._declared
        #: The leaves that `clear_grads` last cleared, which the next backward pass writes to.
        self.cleared: list[torch.Tensor] = []
        #: By id, each leaf that is not an input, with the gradient that the user left on it.
        self._user_grads: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._knows_nested = False

    def discover(self, roots: Iterable[torch.Tensor], inputs: Iterable[torch.Tensor]) -> None:
        """Find the leaves of the autograd graph under `roots`, and save their gradients. Call it before backward."""
        input_ids = set(map(id, inputs))
        for leaf in (*self.parameters.values(), *_graph_leaves(roots)):
            if id(leaf) not in input_ids:
                self._user_grads.setdefault(id(leaf), (leaf, leaf.grad))
        self._name_captured()

    @contextmanager
    def discovering_nested(self, inputs: Iterable[torch.Tensor]) -> Iterator[None]:
        """Find the leaves of backward passes that the first one starts, as re-entrant checkpointing does.

        Their graphs do not exist until then. The leaves that are made for such a pass end with it, and are left out.
        """
        if self._knows_nested:
            yield
            return
        self._knows_nested = True
        backward, known = torch.autograd.backward, {*map(id, inputs), *self._user_grads}
        found = WeakIdKeyDictionary()

        @functools.wraps(backward)
        def nested(tensors: Any, *args: Any, **kwargs: Any) -> None:
            for leaf in _graph_leaves(listed_tensors(tensors)):
                if id(leaf) not in known and leaf not in found:
                    found[leaf], leaf.grad = leaf.grad, None
            backward(tensors, *args, **kwargs)

        try:
            with patching.attribute(torch.autograd, "backward", nested):
                yield
        finally:
            self._user_grads.update((id(leaf), (leaf, grad)) for leaf, grad in found.items())
            self._name_captured()

    def _name_captured(self) -> None:
        declared = set(map(id, self._declared.values()))
        captured = [leaf for leaf, _ in self._user_grads.values() if id(leaf) not in declared]
        self.parameters = self._declared | {f"captured[{position}]": leaf for position, leaf in enumerate(captured)}

    def clear_grads(self) -> None:
        inputs = (leaf for leaf in self._inputs.leaves if leaf.requires_grad)
        self.cleared = [*inputs, *(leaf for leaf, _ in self._user_grads.values())]
        for leaf in self.cleared:
            leaf.grad = None

    def restore_grads(self) -> None:
        for leaf, grad in self._user_grads.values():
            leaf.grad = grad


def _named_parameters(fn: Callable[..., Any], inputs: Inputs) -> dict[str, torch.Tensor]:
    modules = [*modules_in(fn), *modules_in(inputs.args, "args"), *modules_in(inputs.kwargs, "kwargs")]
    by_identity: dict[int, tuple[str, torch.Tensor]] = {}
    for path, module in modules:
        for name, parameter in module.named_parameters(path.removeprefix(".")):
            by_identity.setdefault(id(parameter), (name, parameter))
    for node in walk(fn):  # Weights that are plain tensors, or whose owner is not a module.
        if isinstance(node.value, torch.Tensor) and node.value.requires_grad and is_leaf(node.value):
            by_identity.setdefault(id(node.value), (node.path.removeprefix("."), node.value))
    return dict(by_identity.values())


def _graph_leaves(roots: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    found, pending, seen = [], [root.grad_fn for root in roots], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                found.append(node.variable)
            pending += [following for following, _ in node.next_functions]
    return found

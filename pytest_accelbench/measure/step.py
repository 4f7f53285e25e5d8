"""A mode as a plain callable."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .._util.containers import map_leaves
from ..backends.base import Backend
from ..backends.work import Work
from ..errors import AccelError
from .inputs import Inputs
from .placing import modules_in, tensors_in
from .precision import Precision

__tracebackhide__ = True


@dataclass(frozen=True)
class Mode:
    name: str
    backend: Backend
    precision: Precision
    #: Record the autograd graph in `fwd`.
    grad: bool = False
    loss: Callable[[Any], Any] | None = None
    optimizer: Callable[[list[torch.Tensor]], Any] | None = None

    @property
    def backward(self) -> bool:
        return self.name != "fwd"


@dataclass(frozen=True)
class FirstCall:
    """What the first call gave, in memory that later calls do not touch."""

    output: Any
    grads: dict[str, torch.Tensor]
    #: The names that inputs have in `grads`, in the order given.
    inputs: list[str]
    #: The names that parameters have in `grads`. Those in a closure are `captured[0]` and so on.
    parameters: dict[str, torch.Tensor]


class Step:
    def __init__(self, fn: Callable[..., Any], compiled: Callable[..., Any], inputs: Inputs, mode: Mode) -> None:
        self._fn = fn
        self._compiled = compiled
        self.inputs = inputs
        self._mode = mode
        self._context = torch.enable_grad if mode.backward or mode.grad else torch.no_grad
        self.parameters = _named_parameters(fn, inputs)
        # Every leaf that backward writes to, bar the inputs, with the gradient that it had before.
        self._borrowed: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._upstream: dict[tuple[int, torch.Size], torch.Tensor] = {}
        self._seeds: list[torch.Tensor] = []
        self._roots: list[torch.Tensor] = []
        self._output: Any = None
        self._written: list[torch.Tensor] = []
        self._optimizer: Any = None

    def first(self) -> FirstCall:
        """Make the first call, and learn from it what the later ones need."""
        backend = self._mode.backend
        with self._context(), self.inputs.watched():
            output = self._first_forward()
            kept = map_leaves(self._protected, output)
            inputs = self.inputs.named(self._fn)
            inputs = {f"{name} (input)" if name in self.parameters else name: leaf for name, leaf in inputs.items()}
            grads = self._first_backward(output, inputs) if self._mode.backward else {}
            backend.wait((output, grads))
            if backend.lazy:
                kept, grads = map_leaves(_copied, (kept, grads))
            return FirstCall(kept, grads, list(inputs), self.parameters)

    def _protected(self, leaf: Any) -> Any:
        # Backward or the optimizer may overwrite it. On a lazy device, a copy now would change the graph.
        return leaf if self._mode.backend.lazy else _copied(leaf)

    def _first_forward(self) -> Any:
        try:
            return self._forward(self._compiled)
        except RuntimeError as error:
            if "leaf Variable that requires grad is being used in an in-place" not in str(error):
                raise
        self.inputs.pass_copies()
        return self._forward(self._compiled)

    def _first_backward(self, output: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        roots = self._roots_of(output)
        own = {id(leaf) for leaf in inputs.values()}
        others = [leaf for leaf in (*self.parameters.values(), *_leaves_behind(roots)) if id(leaf) not in own]
        for leaf in others:
            self._borrowed.setdefault(id(leaf), (leaf, leaf.grad))
        known = {id(parameter) for parameter in self.parameters.values()}
        captured = [leaf for leaf, _ in self._borrowed.values() if id(leaf) not in known]
        self.parameters |= {f"captured[{position}]": leaf for position, leaf in enumerate(captured)}
        self._clear_grads()
        self._seed(roots)
        if self._mode.name == "bwd":
            self._mode.backend.wait(roots)
        self._backward(roots)
        named = {**self.parameters, **inputs}
        grads = {name: self._protected(leaf.grad) for name, leaf in named.items() if leaf.grad is not None}
        if self._mode.optimizer and self._mode.name == "fwd_bwd":
            trainable = [leaf for leaf in self.parameters.values() if leaf.requires_grad]
            if not trainable:
                raise AccelError("optimizer= has no parameters to update. Measure a module that has some.")
            self._optimizer = self._mode.optimizer(trainable)
            self._optimizer.step()
        return grads

    def work(self, *, eager: bool = False) -> Work:
        """Return the call, after `first`. With `eager`, it runs the function uncompiled."""
        fn, inputs = self._fn if eager else self._compiled, self.inputs
        new = partial(Work, context=self._context, replayable=inputs.replayable)
        if self._mode.name == "bwd":
            return new(lambda: self._backward(self._roots), partial(self._prepare_backward, fn))
        if self._mode.name == "fwd_bwd":
            return new(partial(self._train, fn), self._prepare_training)
        if inputs.stable and not self._mode.precision.autocasts:
            return new(partial(fn, *inputs.args, **inputs.kwargs))
        return new(partial(self._forward, fn), None if inputs.stable else self._prepare_forward)

    def _forward(self, fn: Callable[..., Any]) -> Any:
        # A real step casts its weights anew, even if the test has wrapped all our calls in one autocast.
        torch.clear_autocast_cache()
        with self._mode.precision.autocast():
            return fn(*self.inputs.args, **self.inputs.kwargs)

    def _roots_of(self, output: Any) -> list[torch.Tensor]:
        if self._mode.loss:
            with self._mode.precision.autocast():
                output = self._mode.loss(output)
        tensors = [output] if isinstance(output, torch.Tensor) else tensors_in(output).values()
        roots = [tensor for tensor in tensors if tensor.grad_fn is not None]
        if not roots:
            raise AccelError(
                f"{self._mode.name} has nothing to differentiate: no output depends on a floating input or a "
                "trainable parameter. Return such a tensor, or measure fwd."
            )
        return roots

    def _seed(self, roots: list[torch.Tensor]) -> None:
        """Copy the upstream gradients, which some kernels overwrite."""
        keys = [(position, root.shape) for position, root in enumerate(roots)]
        if keys != list(self._upstream):
            self._upstream = {key: self._random_like(key[0], root) for key, root in zip(keys, roots, strict=True)}
        self._seeds = [gradient.clone() for gradient in self._upstream.values()]

    def _random_like(self, position: int, root: torch.Tensor) -> torch.Tensor:
        # Ones would give softmax a zero gradient. bfloat16 values are the same at every precision.
        generator = torch.Generator().manual_seed(1000 + position)
        values = torch.randn(root.shape, generator=generator, dtype=torch.float32, device="cpu").bfloat16()
        with self._mode.backend.meter.unseen():
            return self._mode.backend.sharding.like(values if root.ndim else torch.ones_like(values), root)

    def _backward(self, roots: list[torch.Tensor]) -> object:
        torch.autograd.backward(roots, self._seeds)
        return roots, self._written

    def _clear_grads(self) -> None:
        self._written = [*self.inputs.leaves, *(leaf for leaf, _ in self._borrowed.values())]
        for leaf in self._written:
            leaf.grad = None

    def _prepare_forward(self) -> object:
        self.inputs.renew()
        return self.inputs.args, self.inputs.kwargs

    def _prepare_backward(self, fn: Callable[..., Any]) -> object:
        # Each backward gets its own forward, since fused kernels may overwrite what it saved.
        self.forget()
        self.inputs.renew()
        self._clear_grads()
        self._output = self._forward(fn)
        self._roots = self._roots_of(self._output)
        self._seed(self._roots)
        return self._roots, self._seeds

    def _prepare_training(self) -> object:
        self.inputs.renew()
        self._clear_grads()
        self._seeds = [gradient.clone() for gradient in self._upstream.values()]
        return self.inputs.args, self.inputs.kwargs, self._seeds

    def _train(self, fn: Callable[..., Any]) -> object:
        output = self._forward(fn)
        roots = self._roots_of(output)
        if [root.shape for root in roots] != [seed.shape for seed in self._seeds]:
            raise AccelError("The output's shape changes between calls. Reduce it with using(loss=...).")
        results = self._backward(roots)
        if self._optimizer:
            self._optimizer.step()
        return output, results

    def forget(self) -> None:
        """Drop the last call's results."""
        self._output, self._roots = None, []
        self._clear_grads()

    @contextmanager
    def gradients_restored(self) -> Iterator[None]:
        try:
            yield
        finally:
            for leaf, grad in self._borrowed.values():
                leaf.grad = grad


def _copied(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def _named_parameters(fn: Callable[..., Any], inputs: Inputs) -> dict[str, torch.Tensor]:
    modules = [*modules_in(fn), *modules_in(inputs.args, "args"), *modules_in(inputs.kwargs, "kwargs")]
    by_identity: dict[int, tuple[str, torch.Tensor]] = {}
    for path, module in modules:
        for name, parameter in module.named_parameters(path):
            by_identity.setdefault(id(parameter), (name, parameter))
    return dict(by_identity.values())


def _leaves_behind(roots: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Find the leaves of an autograd graph, which include those that the function holds in a closure."""
    found, pending, seen = [], [root.grad_fn for root in roots], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            pending += [following for following, _ in node.next_functions]
    return found

"""A mode as a plain callable."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..backends.base import Backend
from ..backends.work import Work
from ..errors import AccelError
from ..state.copying import copied
from ..state.inputs import Inputs
from ..state.objects import walk
from ..state.placing import is_module, listed_tensors, modules_in, tensor_paths
from ..state.rewinding import Rewinder
from .awaiting import Finisher, is_unfinished
from .gradients import copy_for, extent, leaves_behind, upstream_for
from .precision import Precision

__tracebackhide__ = True

#: The outputs to differentiate, by path, each with the number of its random upstream gradient.
Upstream = Mapping[str, int]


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

    @property
    def steps(self) -> bool:
        return self.name == "fwd_bwd" and self.optimizer is not None


@dataclass(frozen=True)
class Call:
    """What one call gave, in memory that later calls do not touch."""

    output: Any
    grads: dict[str, torch.Tensor]
    #: The names that inputs have in `grads`, in the order given.
    inputs: list[str]
    #: The names that parameters have in `grads`. Those in a closure are `captured[0]` and so on.
    parameters: dict[str, torch.Tensor]
    #: The paths of the outputs that have a gradient.
    differentiable: frozenset[str]
    #: The ids of the tensors that were returned, by path.
    returned: dict[str, int]


class Step:
    def __init__(self, fn: Callable[..., Any], compiled: Callable[..., Any], inputs: Inputs, mode: Mode) -> None:
        self.fn = fn
        self._compiled = compiled
        self.inputs = inputs
        self.mode = mode
        self._context = torch.enable_grad if mode.backward or mode.grad else torch.no_grad
        self.parameters = _named_parameters(fn, inputs)
        self.rewinder = Rewinder(fn, inputs, mode.backend, stepped=mode.steps, grads=not mode.backward)
        # Compiled, a generator function has been run to its end already, so the first call would not show the need.
        self._finisher = Finisher() if inspect.isgeneratorfunction(fn) else None
        # Every leaf that backward writes to, bar the inputs, with the gradient that it had before.
        self._borrowed: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._upstream: dict[tuple[int, object], torch.Tensor] = {}
        self._seeds: list[torch.Tensor] = []
        self._roots: list[torch.Tensor] = []
        self._output: Any = None
        self._written: list[torch.Tensor] = []
        self._optimizer: Any = None

    def call(self, upstream: Upstream | None = None, *, eager: bool = False, optimize: bool = False) -> Call:
        """Make one untimed call and keep its results. The first teaches the step what later ones need."""
        backend, inputs = self.mode.backend, self.inputs.named_leaves() if self.mode.backward else {}
        with self._context():
            if self.mode.backward:
                self._clear_grads()
            output = self._learning_forward(self.fn if eager else self._compiled)
            tensors = dict(tensor_paths(output, "output"))
            self._finish(tensors)
            kept = self._protected(output)
            inputs = {f"{name} (input)" if name in self.parameters else name: leaf for name, leaf in inputs.items()}
            grads = self._kept_backward(output, tensors, inputs, upstream) if self.mode.backward else {}
            if optimize and self.mode.steps:
                self._start_optimizer()
            backend.wait((list(tensors.values()), grads))
            if backend.lazy:
                kept, grads = copied((kept, grads), is_module)
        differentiable = frozenset(path for path, tensor in tensors.items() if tensor.grad_fn is not None)
        returned = {path: id(tensor) for path, tensor in tensors.items()}
        return Call(kept, grads, list(inputs), self.parameters, differentiable, returned)

    def _finish(self, results: dict[str, torch.Tensor]) -> None:
        """Wait before results are copied, since another stream may still be writing them."""
        if not self.mode.backend.lazy:
            self.mode.backend.wait(results)

    def _protected(self, value: Any) -> Any:
        # Backward or the optimizer may overwrite it. On a lazy device, a copy now would change the graph.
        return value if self.mode.backend.lazy else copied(value, is_module)

    def _learning_forward(self, fn: Callable[..., Any]) -> Any:
        try:
            output = self._forward(fn)
            if self._finisher is None and is_unfinished(output):
                self._finisher = Finisher()
                with self.mode.precision.autocast():
                    return self._finisher(output)
            return output
        except RuntimeError as error:
            if self.inputs.writes_leaves or "leaf Variable that requires grad is being" not in str(error):
                raise
        self.rewinder.restore()
        self.inputs.allow_writes()
        return self._learning_forward(fn)

    def _kept_backward(
        self, output: Any, tensors: dict[str, torch.Tensor], inputs: dict[str, torch.Tensor], upstream: Upstream | None
    ) -> dict[str, torch.Tensor]:
        backend = self.mode.backend
        roots = self._roots_of(output) if self.mode.loss or not upstream else []
        seeds = self._seeds_for(roots) if roots else []
        for path, number in (upstream or {}).items():
            roots.append(tensors[path])
            seeds.append(upstream_for(tensors[path], number, backend, unit_scalar=False))
        own = {id(leaf) for leaf in inputs.values()}
        for leaf in (*self.parameters.values(), *leaves_behind(roots)):
            if id(leaf) not in own:
                self._borrowed.setdefault(id(leaf), (leaf, leaf.grad))
        known = {id(leaf) for name, leaf in self.parameters.items() if not name.startswith("captured[")}
        captured = [leaf for leaf, _ in self._borrowed.values() if id(leaf) not in known]
        self.parameters = self.parameters | {f"captured[{position}]": leaf for position, leaf in enumerate(captured)}
        self._clear_grads()
        if self.mode.name == "bwd":
            backend.wait(roots)
        torch.autograd.backward(roots, seeds)
        named = {**self.parameters, **{name: leaf for name, leaf in inputs.items() if leaf.requires_grad}}
        grads: dict[str, torch.Tensor] = {name: leaf.grad for name, leaf in named.items() if leaf.grad is not None}
        self._finish(grads)
        return {name: self._protected(grad) for name, grad in grads.items()}

    def _start_optimizer(self) -> None:
        assert self.mode.optimizer
        trainable = [leaf for leaf in self.parameters.values() if leaf.requires_grad]
        if not trainable:
            raise AccelError("optimizer= has no parameters to update. Measure a module that has some.")
        self._optimizer = self.mode.optimizer(trainable)
        self._optimizer.step()

    def work(self, *, eager: bool = False) -> Work:
        """Return the call as it is timed, once one has been made. With `eager`, it runs the function uncompiled."""
        fn, inputs, rewinder = self.fn if eager else self._compiled, self.inputs, self.rewinder
        new = partial(Work, context=self._context, unreplayable=self._unreplayable())
        if self.mode.name == "bwd":
            return new(lambda: self._backward(self._roots), partial(self._prepare_backward, fn))
        if self.mode.name == "fwd_bwd":
            return new(partial(self._train, fn), self._prepare_training)
        if rewinder.idle and not (self.mode.precision.autocasts or self._finisher):
            return new(partial(fn, *inputs.args, **inputs.kwargs))
        return new(partial(self._forward, fn), None if rewinder.idle else self._prepare_forward)

    def _unreplayable(self) -> str | None:
        if not self.rewinder.replayable:
            return "a graph cannot replay setup=, or the restoring of state that lives on the host"
        if not all(group.get("capturable", True) for group in getattr(self._optimizer, "param_groups", ())):
            return f"its {type(self._optimizer).__name__} was made without capturable=True"
        if self._reduces_gradients:
            return "DistributedDataParallel ties backward to the stream on which it was built"
        return None

    @cached_property
    def _reduces_gradients(self) -> bool:
        held = modules_in((self.fn, self.inputs.args, self.inputs.kwargs)) if self.mode.backward else ()
        return any(isinstance(each, DistributedDataParallel) for _, module in held for each in module.modules())

    def _forward(self, fn: Callable[..., Any]) -> Any:
        # A real step casts its weights anew, even if the test has wrapped all our calls in one autocast.
        torch.clear_autocast_cache()
        with self.mode.precision.autocast():
            output = fn(*self.inputs.args, **self.inputs.kwargs)
            return self._finisher(output) if self._finisher else output

    def _roots_of(self, output: Any) -> list[torch.Tensor]:
        if self.mode.loss:
            with self.mode.precision.autocast():
                output = self.mode.loss(output)
        tensors = [output] if isinstance(output, torch.Tensor) else listed_tensors(output)
        roots = [tensor for tensor in tensors if tensor.grad_fn is not None]
        roots = roots or [tensor for _, tensor in tensor_paths(output) if tensor.grad_fn is not None]
        if not roots:
            raise AccelError(
                f"{self.mode.name} has nothing to differentiate: no output depends on a floating input or a "
                "trainable parameter. Return such a tensor, or measure fwd."
            )
        return roots

    def _seeds_for(self, roots: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return copies of the upstream gradients, which some kernels overwrite."""
        keys = [(position, extent(root)) for position, root in enumerate(roots)]
        if keys != list(self._upstream):
            backend = self.mode.backend
            self._upstream = {key: upstream_for(root, key[0], backend) for key, root in zip(keys, roots, strict=True)}
        return [copy_for(root, gradient) for root, gradient in zip(roots, self._upstream.values(), strict=True)]

    def _backward(self, roots: list[torch.Tensor]) -> object:
        torch.autograd.backward(roots, self._seeds)
        return roots, self._written

    def _clear_grads(self) -> None:
        inputs = (leaf for leaf in self.inputs.leaves if leaf.requires_grad)
        self._written = [*inputs, *(leaf for leaf, _ in self._borrowed.values())]
        for leaf in self._written:
            leaf.grad = None

    def _prepare_forward(self) -> object:
        self.rewinder.next_call()
        return self.inputs.args, self.inputs.kwargs

    def _prepare_backward(self, fn: Callable[..., Any]) -> object:
        # Each backward gets its own forward, since fused kernels may overwrite what it saved.
        self.forget()
        self.rewinder.next_call()
        self._clear_grads()
        self._output = self._forward(fn)
        self._roots = self._roots_of(self._output)
        self._seeds = self._seeds_for(self._roots)
        return self._roots, self._seeds

    def _prepare_training(self) -> object:
        self.rewinder.next_call()
        self._clear_grads()
        self._seeds = [gradient.clone() for gradient in self._upstream.values()]
        return self.inputs.args, self.inputs.kwargs, self._seeds

    def _train(self, fn: Callable[..., Any]) -> object:
        output = self._forward(fn)
        roots = self._roots_of(output)
        if any(root.is_nested for root in roots) or [root.shape for root in roots] != [s.shape for s in self._seeds]:
            self._refit_seeds(roots)
        results = self._backward(roots)
        if self._optimizer:
            self._optimizer.step()
        return output, results

    def _refit_seeds(self, roots: list[torch.Tensor]) -> None:
        if [extent(root) for root in roots] != [extent(seed) for seed in self._seeds]:
            raise AccelError("The output's shape changes between calls. Reduce it with using(loss=...).")
        self._seeds = [
            copy_for(root, seed) if root.layout == torch.jagged and root.shape != seed.shape else seed
            for root, seed in zip(roots, self._seeds, strict=True)
        ]

    def forget(self) -> None:
        """Drop the last call's results."""
        self._output, self._roots = None, []
        if self.mode.backward:
            self._clear_grads()

    def close(self) -> None:
        for leaf, grad in self._borrowed.values():
            leaf.grad = grad
        if self._finisher:
            self._finisher.close()


def _named_parameters(fn: Callable[..., Any], inputs: Inputs) -> dict[str, torch.Tensor]:
    modules = [*modules_in(fn), *modules_in(inputs.args, "args"), *modules_in(inputs.kwargs, "kwargs")]
    by_identity: dict[int, tuple[str, torch.Tensor]] = {}
    for path, module in modules:
        for name, parameter in module.named_parameters(path.removeprefix(".")):
            by_identity.setdefault(id(parameter), (name, parameter))
    for node in walk(fn):  # Weights that are no parameters, or that are held by another kind of object.
        if isinstance(node.value, torch.Tensor) and node.value.requires_grad and node.value.is_leaf:
            by_identity.setdefault(id(node.value), (node.path.removeprefix("."), node.value))
    return dict(by_identity.values())

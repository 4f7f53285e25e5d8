"""All that one call did, on the host: what it returned, what it wrote, and its gradients."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..call.step import Call, Step
from ..state.objects import everything_in
from ..state.placing import modules_in
from ..state.rewinding import state_holder
from .host_values import Readout, Write, fetched, read_output, read_state, writes_between

__tracebackhide__ = True

#: The start of the paths into the function's own module or object. An argument's start is its position or keyword.
SELF = "self"


@dataclass(frozen=True)
class Effects:
    output: Readout
    grads: dict[str, torch.Tensor]
    writes: dict[str, Write]
    #: The paths of the arguments' and the module's tensors and numbers before the call.
    paths: frozenset[str]
    #: The function's own buffers, in order.
    buffers: dict[str, torch.Size]
    #: The written tensors that are all that the call returns.
    in_place: frozenset[str]
    #: The inputs that require grad, unless autograd saw one written. Fused kernels reuse them for their gradients.
    donated: frozenset[str]
    #: The function's own name for each start of a path.
    names: dict[str, str]
    #: These are as in `Call`.
    inputs: list[str]
    parameters: dict[str, torch.Tensor]
    differentiable: frozenset[str]

    def shown(self, path: str) -> str:
        start = max((start for start in self.names if path.startswith(start)), key=len, default="")
        return self.names.get(start, "") + path.removeprefix(start)


def roots_of(step: Step) -> list[tuple[str, object]]:
    inputs = step.inputs
    args = [(f"args[{position}]", arg) for position, arg in enumerate(inputs.args)]
    return [(SELF, state_holder(step.fn)), *args, *((f"kwargs[{name!r}]", arg) for name, arg in inputs.kwargs.items())]


def tensors_of(step: Step) -> dict[str, torch.Tensor]:
    found = (each for name, root in roots_of(step) for each in everything_in(root, name, within=True))
    return {path: leaf for path, leaf in found if isinstance(leaf, torch.Tensor)}


def observe(step: Step, make_call: Callable[[], Call], *, trainable: bool) -> tuple[Call, Effects]:
    """Make a call, and read what it did. Without `trainable`, what an optimizer steps is left out."""
    backend, inputs = step.mode.backend, step.inputs

    def state(*, copy: bool) -> Readout:
        with backend.meter.unseen():
            return read_state(roots_of(step), backend, trainable=trainable, grads=not step.mode.backward, copy=copy)

    before, given = state(copy=True), tensors_of(step)
    own = {id(buffer) for _, module in modules_in(step.fn) for buffer in module.buffers()}
    buffers = {path: tensor.shape for path, tensor in given.items() if id(tensor) in own and path.startswith(SELF)}
    call = make_call()
    writes = writes_between(before, state(copy=False))
    with backend.meter.unseen():
        output = read_output(call.output, backend)
        grads = {name: fetched(grad, backend) for name, grad in call.grads.items()}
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
        names=names,
        inputs=call.inputs,
        parameters=call.parameters,
        differentiable=call.differentiable,
    )

"""Everything that a call could change in its arguments and modules, and putting it back."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.nn.parallel import DistributedDataParallel

from .._compat.torch import is_fully_sharded
from ..errors import AccelError
from . import snapshots
from .objects import BUILT_WHOLE, Node, walk
from .snapshots import Accessed, Bindings, Gradient, Layout, Leaf, Progress, Snapshot, Values

__tracebackhide__ = True

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass(frozen=True)
class _Part:
    path: str
    value: object
    snapshot: Snapshot
    #: It belongs to an optimizer's steps or to running statistics, and is left to change from call to call.
    goes_on: bool


class State:
    """Snapshots of all that `roots` hold. Their keys are the names that messages use.

    `stepped` says that an optimizer of the plugin's updates the trainable parameters. Without `grads`, gradients
    are left to the caller, and without `weights`, so are the values of parameters. Values wait `on_host`, so that
    a model which fills its device can be measured.
    """

    def __init__(
        self,
        roots: dict[str, object],
        *,
        stepped: bool = False,
        grads: bool = True,
        weights: bool = True,
        on_host: bool = True,
    ) -> None:
        # FSDP swaps and frees its parameters by a plan of its own.
        found = (node for name, root in roots.items() for node in walk(root, name, is_fully_sharded))
        nodes = list({id(node.value): node for node in found}.values())
        going_on = _going_on(nodes, stepped=stepped)
        self._parts = [
            _Part(node.path, node.value, snapshot, id(node.value) in going_on and not isinstance(snapshot, Gradient))
            for node in nodes
            for snapshot in _snapshots(node, grads=grads, weights=weights, on_host=on_host)
        ]
        # Values go back last, into the memory that they came from.
        self._parts.sort(key=lambda part: isinstance(part.snapshot, Values))
        self._changing: list[_Part] = []

    def learn(self, *, refuse: bool) -> None:
        """Find out what the call has changed, for `undo`. With `refuse`, fail if some of it cannot be put back."""
        changed = [part for part in self._parts if not part.goes_on and part.snapshot.changed()]
        self._changing = changed
        for part in changed:
            if isinstance(part.snapshot, Values):
                part.snapshot.keep_on_device()
        kept = set(map(id, changed))
        self._parts = [part for part in self._parts if id(part) in kept or part.goes_on or not _is_weight(part)]
        if refuse and (used := [part for part in changed if isinstance(part.snapshot, Progress)]):
            names = ", ".join(f"{part.path} (a {type(part.value).__name__})" for part in used)
            raise AccelError(
                f"The call advances {names}, which cannot be put back, so later calls would do other work. "
                "Pass a list, or make it anew for each call with using(setup=...)."
            )

    @property
    def changes(self) -> bool:
        return bool(self._changing)

    @property
    def writes_weights(self) -> bool:
        return any(map(_is_weight, self._changing))

    @property
    def moves_tensors(self) -> bool:
        return any(isinstance(part.snapshot, Layout) for part in self._changing)

    @property
    def replayable(self) -> bool:
        """Tell whether a recording of `undo` and of the call does the same as they do."""
        return not any(isinstance(part.snapshot, Accessed) for part in self._changing)

    def undo(self) -> None:
        """Put back what `learn` found, without looking."""
        for part in self._changing:
            part.snapshot.restore()

    def restore(self, *, going_on: bool = True, owned: Collection[int] = ()) -> None:
        """Put back whatever has changed. What goes on is left without `going_on`, or if its id is in `owned`."""
        for part in self._parts:
            left = part.goes_on and (not going_on or id(part.value) in owned)
            if not left and part.snapshot.changed():
                part.snapshot.restore()

    @contextmanager
    def rewound(self, owned: Collection[int]) -> Iterator[None]:
        """Go back to the start. Afterwards, the tensors whose ids are in `owned` have their latest values again."""
        tensors = {id(part.value): part.value for part in self._parts if part.goes_on and id(part.value) in owned}
        latest = State({"": list(tensors.values())}, grads=False)
        self.restore()
        try:
            yield
        finally:
            latest.restore()


def _is_weight(part: _Part) -> bool:
    return isinstance(part.value, torch.nn.Parameter) and isinstance(part.snapshot, Values)


def _snapshots(node: Node, *, grads: bool, weights: bool, on_host: bool) -> list[Snapshot]:
    value = node.value
    found: list[Snapshot] = []
    # DDP's own attributes mirror its reducer, which cannot be rewound.
    if node.contents and not isinstance(value, (*BUILT_WHOLE, DistributedDataParallel)):
        found.append(Bindings(value))
    if isinstance(value, torch.Tensor):
        if value.is_leaf:
            found.append(Leaf(value))
        if weights or not isinstance(value, torch.nn.Parameter):
            found += snapshots.of_tensor(value, on_host=on_host)
        if grads and value.is_leaf and node.contents:
            found.append(Gradient(value))
    elif snapshot := snapshots.of_opaque(value):
        found.append(snapshot)
    return found


def _going_on(nodes: list[Node], *, stepped: bool) -> set[int]:
    found: set[int] = set()
    for value in (node.value for node in nodes):
        if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            held = [node.value for node in walk(value, skip=lambda each: isinstance(each, torch.nn.Module))]
            # Gradients are what a step is given, so each one has to find the same.
            gradients = {id(each.grad) for each in held if isinstance(each, torch.Tensor) and each.is_leaf}
            found |= set(map(id, held)) - gradients
        elif isinstance(value, torch.nn.Module) and getattr(value, "track_running_stats", False):
            found |= {id(buffer) for name, buffer in value.named_buffers(recurse=False) if name in _STATISTICS}
        elif stepped and isinstance(value, torch.nn.Parameter) and value.requires_grad:
            found.add(id(value))
    return found

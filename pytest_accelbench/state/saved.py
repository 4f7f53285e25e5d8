"""Save all the state that some objects hold, and decide which pieces of it are restored between calls.

`snapshots.py` knows how to save and restore one piece. `Policy` names the choices, and `SavedState` applies them.
"""

import enum
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ..errors import AccelError
from .assignments import Assignment
from .fsdp import Resharding, Shard, ShardedObjects, hides_attributes
from .objects import Node, is_module, walk
from .snapshots import Bindings, Gradient, HostState, IteratorPosition, Layout, Snapshot, Values, snapshots_of

__tracebackhide__ = True

_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Policy(enum.Enum):
    """What happens to a piece of state between two calls."""

    #: It is restored before every call.
    RESET = enum.auto()
    #: It carries over from call to call, as in a training loop, and is restored only after the last.
    PERSISTENT = enum.auto()


@dataclass(frozen=True)
class _Piece:
    """One piece of an object's state, such as a tensor's values or the items of a list."""

    path: str
    owner: object
    snapshot: Snapshot
    policy: Policy

    @property
    def is_weight(self) -> bool:
        return isinstance(self.owner, torch.nn.Parameter) and isinstance(self.snapshot, Values | Shard)


def _policy_for(owner: object, snapshot: Snapshot, persistent: Collection[int]) -> Policy:
    if isinstance(snapshot, Resharding):
        return Policy.PERSISTENT
    # A stepped parameter persists, but its gradient is an input of the step.
    return Policy.PERSISTENT if id(owner) in persistent and not isinstance(snapshot, Gradient) else Policy.RESET


def _persistent_objects(nodes: list[Node], *, stepped: bool) -> set[int]:
    """Return the ids of what training advances: optimizers, schedulers, their parameters, and running statistics."""
    found: set[int] = set()
    for value in (node.value for node in nodes):
        if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            held = [node.value for node in walk(value, skip=is_module)]
            # Gradients are the input of an optimizer's step, so every step must find the same ones.
            gradients = {id(each.grad) for each in held if isinstance(each, torch.Tensor) and each.is_leaf}
            found |= set(map(id, held)) - gradients
        elif isinstance(value, torch.nn.Module) and getattr(value, "track_running_stats", False):
            found |= {id(buffer) for name, buffer in value.named_buffers(recurse=False) if name in _RUNNING_STATISTICS}
        elif stepped and isinstance(value, torch.nn.Parameter) and value.requires_grad:
            found.add(id(value))
    return found


class SavedState:
    """Snapshots of everything that some objects hold, each with its policy.

    `restore` compares every piece with its snapshot, which is too slow to do between timed calls. So `find_changes`
    notes once which pieces a call changes, and `undo` restores just those.

    Args:
        roots: The objects, under the names that messages use.
        stepped: The optimizer from `using(optimizer=...)` updates the trainable parameters.
        grads: Save which gradient each leaf has.
        weights: Save the values of parameters.
        on_host: Keep the saved values on the host, so that a model which fills its device can be measured.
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
        found = [node for name, root in roots.items() for node in walk(root, name, hides_attributes)]
        sharded = ShardedObjects(found)
        nodes = list({id(node.value): node for node in (*sharded.hidden, *found)}.values())
        persistent = _persistent_objects(nodes, stepped=stepped)
        options = {"grads": grads, "weights": weights, "on_host": on_host}
        self._pieces = [
            _Piece(node.path, node.value, snapshot, _policy_for(node.value, snapshot, persistent))
            for node in nodes
            for snapshot in (
                *sharded.snapshots_of(node.value, **options),
                *(() if sharded.manages(node.value) else snapshots_of(node, **options)),
            )
        ]
        # Values are restored last, once each tensor points at its original memory again.
        self._pieces.sort(key=lambda piece: isinstance(piece.snapshot, Values))
        self._changed: list[_Piece] = []

    def find_changes(self, *, strict: bool) -> None:
        """Note the pieces that a call has changed, for `undo`. With `strict`, fail if one cannot be restored."""
        known = set(map(id, self._changed))
        self._changed = [
            piece
            for piece in self._pieces
            if id(piece) in known or (piece.policy is Policy.RESET and piece.snapshot.changed())
        ]
        for piece in self._changed:
            if isinstance(piece.snapshot, Values):
                piece.snapshot.keep_on_device()
        if strict and (advanced := [piece for piece in self._changed if isinstance(piece.snapshot, IteratorPosition)]):
            names = ", ".join(f"{piece.path} (a {type(piece.owner).__name__})" for piece in advanced)
            raise AccelError(
                f"The call advances {names}, which cannot be restored, so later calls would do different work. "
                "Pass a list, or make a new one for each call with using(setup=...)."
            )

    def forget_unwritten_weights(self) -> None:
        """Free the copies of the weights that the call only reads."""
        changed = set(map(id, self._changed))
        self._pieces = [
            piece
            for piece in self._pieces
            if id(piece) in changed or piece.policy is Policy.PERSISTENT or not piece.is_weight
        ]

    def differs(self) -> bool:
        return any(piece.snapshot.changed() for piece in self._pieces)

    def assignments(self) -> Iterator[Assignment]:
        """Yield what is now stored in the objects that `find_changes` noted."""
        for piece in self._changed:
            if isinstance(piece.snapshot, Bindings):
                yield from piece.snapshot.assignments(piece.path)

    def written(self) -> dict[str, torch.Tensor]:
        """Return the tensors whose values a call changes, by path."""
        pieces = (each for each in self._changed if isinstance(each.snapshot, Values | Shard))
        return {each.path: each.owner for each in pieces if isinstance(each.owner, torch.Tensor)}

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    @property
    def writes_weights(self) -> bool:
        return any(piece.is_weight for piece in self._changed)

    @property
    def moves_tensors(self) -> bool:
        return any(isinstance(piece.snapshot, Layout) for piece in self._changed)

    @property
    def changes_host_state(self) -> bool:
        return any(isinstance(piece.snapshot, HostState) for piece in self._changed)

    def undo(self) -> None:
        """Restore the pieces that `find_changes` noted, without comparing anything."""
        for piece in self._changed:
            piece.snapshot.restore()

    def restore(self, *, persistent: bool = True, owned: Collection[int] = ()) -> None:
        """Restore every piece that differs from its snapshot.

        Persistent pieces are included only with `persistent`, and never for an object whose id is in `owned`.
        """
        for piece in self._pieces:
            stays = piece.policy is Policy.PERSISTENT and (not persistent or id(piece.owner) in owned)
            if not stays and piece.snapshot.changed():
                piece.snapshot.restore()

    @contextmanager
    def rewound(self, owned: Collection[int]) -> Iterator[None]:
        """Restore everything for the block. Afterwards, persistent tensors in `owned` get their latest values back."""
        owners = {id(piece.owner): piece.owner for piece in self._pieces if piece.policy is Policy.PERSISTENT}
        latest = SavedState({"": [owner for identity, owner in owners.items() if identity in owned]}, grads=False)
        self.restore()
        try:
            yield
        finally:
            latest.restore()

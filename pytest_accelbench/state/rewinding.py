"""Start every call from the state that the first call found, but for what `Rewinder.carried` names.

`snapshots.py` knows how to save and restore one piece of state. This module decides which pieces are restored, and
when: `Policy` names the choices, `SavedState` applies them, and `Rewinder` does so around a function's calls.
"""

import enum
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from ..backends.base import Backend
from ..errors import AccelError
from .assignments import Assignment, parts_of
from .fsdp import Resharding, Shard, ShardedObjects, hides_attributes
from .inputs import Inputs
from .objects import Node, is_module, tensors_held_by, walk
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
        # Free the copies of the weights that the call only reads.
        changed = set(map(id, self._changed))
        self._pieces = [
            piece
            for piece in self._pieces
            if id(piece) in changed or piece.policy is Policy.PERSISTENT or not piece.is_weight
        ]
        if strict and (advanced := [piece for piece in self._changed if isinstance(piece.snapshot, IteratorPosition)]):
            names = ", ".join(f"{piece.path} (a {type(piece.owner).__name__})" for piece in advanced)
            raise AccelError(
                f"The call advances {names}, which cannot be restored, so later calls would do different work. "
                "Pass a list, or make a new one for each call with using(setup=...)."
            )

    def differs(self) -> bool:
        return any(piece.snapshot.changed() for piece in self._pieces)

    def assignments(self) -> Iterator[Assignment]:
        """Yield what is now stored in the objects that `find_changes` noted."""
        for piece in self._changed:
            if isinstance(piece.snapshot, Bindings):
                yield from piece.snapshot.assignments(piece.path)

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def writes_any_of(self, tensors: Collection[int]) -> bool:
        return any(id(each.owner) in tensors and isinstance(each.snapshot, Values | Shard) for each in self._changed)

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


def state_holder(fn: Callable[..., Any]) -> object:
    """Return `fn` if it holds a module or a tensor, and otherwise `None`.

    The state of any other callable, such as one that counts its calls, is left alone, as a closure's is.
    """
    return fn if any(_is_module_or_tensor(node.value) for node in walk(fn, skip=_is_module_or_tensor)) else None


def _is_module_or_tensor(value: object) -> bool:
    return isinstance(value, torch.nn.Module | torch.Tensor)


class Rewinder:
    """Restores a function's own state and its arguments between calls.

    The first call runs inside `first_call`, which finds out what a call changes. `next_call` then undoes just that
    before each timed call, and `restore` leaves the user's objects as they were found. A check makes its extra calls
    inside `single_call`. `stepped` and `grads` are as in `SavedState`.
    """

    def __init__(self, fn: Callable[..., Any], inputs: Inputs, backend: Backend, *, stepped: bool, grads: bool) -> None:
        self._holder = state_holder(fn)
        self._inputs = inputs
        self._backend = backend
        self._options = {"stepped": stepped, "grads": grads}
        #: The function's state and the arguments' state, in that order, from before the first call.
        self._initial: list[SavedState] = []
        #: What `restore` goes back to: `_initial`, except inside `single_call`.
        self._current: list[SavedState] = []
        #: The state of the arguments that `setup=` made last.
        self._from_setup: SavedState | None = None
        self._fn = fn
        self._in_model: set[int] = set()
        #: The tensors that a plain function had in its closure before the first call. They are not restored.
        self.captured: list[torch.Tensor] = []
        #: The first call stored an object in the model where there was none. See `Parts` for what the model is.
        self.builds_objects = False
        #: The first call changed an integer of the function's own, and left no tensor in the model to be undone.
        self.only_counts = False
        #: What `next_call` stores in the model again, after it has undone the latest call.
        self.carried: list[Assignment] = []

    def _save(self, *, weights: bool) -> list[SavedState]:
        with self._backend.meter.unseen():
            roots = {"self": self._holder}, self._inputs.by_name(self._inputs.detached)
            return [SavedState(each, weights=weights, **self._options) for each in roots]

    @contextmanager
    def first_call(self) -> Iterator[None]:
        """Find out what the call in the block changes, and undo it."""
        self._initial = self._current = self._save(weights=True)
        self.captured = tensors_held_by(self._fn, ()) if self._holder is None else []
        try:
            yield
            with self._backend.meter.unseen():
                for state in self._initial:
                    state.find_changes(strict=self._inputs.fresh is None)
                own, given = (list(state.assignments()) for state in self._initial)
                for state in self._initial:
                    state.undo()
            if own or given:  # The arguments from `setup=` are new in every call, even if they are modules.
                self._in_model = parts_of(self._fn, () if self._inputs.fresh else self._inputs.detached).model
                self._note_kinds(self._of_the_model(own), self._of_the_model(given))
        except Exception:
            with suppress(Exception):  # After a device error, restoring may fail too.
                self.restore()
            raise

    def _note_kinds(self, own: list[Assignment], given: list[Assignment]) -> None:
        stored = [*own, *given]
        self.builds_objects = any(each.is_new_object for each in stored)
        writes = any(state.writes_any_of(self._in_model) for state in self._initial)
        has_tensors = writes or any(each.tensors() for each in stored)
        self.only_counts = any(each.is_counter for each in own) and not has_tensors

    @contextmanager
    def single_call(self) -> Iterator[None]:
        """Restore everything that the call in the block changes, to the state at the start of the block."""
        if self._inputs.writes_leaves:
            self._inputs.allow_writes()
        self._current = self._save(weights=any(state.writes_weights for state in self._initial))
        try:
            yield
            with self._backend.meter.unseen():
                for state in self._current:
                    state.find_changes(strict=not (self._initial or self._inputs.fresh))
        finally:
            self.restore()
            self._current = self._initial

    def assignments(self) -> list[Assignment]:
        """Return what is now stored in the model, and was not there before the first call."""
        return self._of_the_model(each for state in self._initial for each in state.assignments())

    def counters(self) -> list[Assignment]:
        """Return the function's own integers that have changed. Those of its arguments are left out."""
        return [each for each in self._of_the_model(self._initial[0].assignments()) if each.is_counter]

    def _of_the_model(self, assignments: Iterable[Assignment]) -> list[Assignment]:
        return list(
            {(id(each.owner), each.path): each for each in assignments if id(each.owner) in self._in_model}.values()
        )

    def carry(self, assignments: list[Assignment]) -> None:
        """End a trial of other assignments: start later calls with these, and undo all that the trial has changed."""
        self.carried = assignments
        with self._backend.meter.unseen():
            if assignments:  # A call that starts with them may change more than the first did.
                for state in self._initial:
                    state.find_changes(strict=False)
            self.undo()
            for state in self._initial:
                state.restore(persistent=False)
            self._backend.wait()

    @property
    def is_noop(self) -> bool:
        """Whether there is nothing to do between two calls."""
        inputs = self._inputs
        return not (inputs.fresh or inputs.writes_leaves or any(state.has_changes for state in self._initial))

    @property
    def replayable(self) -> bool:
        """Whether a device graph can capture `next_call`. A replay runs no host code."""
        return self._inputs.fresh is None and not any(state.changes_host_state for state in self._initial)

    @property
    def moves_tensors(self) -> bool:
        """Whether a call changes the address, shape or strides of one of its tensors."""
        return any(state.moves_tensors for state in self._initial)

    def undo(self) -> None:
        """Undo the latest call."""
        of_function, of_arguments = self._initial
        of_function.undo()
        if self._from_setup:
            self._from_setup.restore(persistent=False)
            self._from_setup = None
        elif self._inputs.fresh is None:
            of_arguments.undo()

    def next_call(self) -> None:
        """Undo the latest call, and prepare the arguments of the next."""
        self.undo()
        for assignment in self.carried:
            assignment.apply()
        inputs, (_, of_arguments) = self._inputs, self._initial
        inputs.renew()
        if inputs.fresh and of_arguments.has_changes:  # `setup=` may return the same objects every time.
            roots = inputs.by_name(inputs.detached)
            self._from_setup = SavedState(roots, weights=of_arguments.writes_weights, on_host=False, **self._options)

    def restore(self, owned: Collection[int] = ()) -> None:
        """Restore everything, except the persistent state of the tensors whose ids are in `owned`."""
        with self._backend.meter.unseen():
            for state in self._current:
                state.restore(owned=owned)

    @contextmanager
    def rewound(self, owned: Collection[int]) -> Iterator[None]:
        """Run the block in the state from before the first call. See `SavedState.rewound` for `owned`."""
        with ExitStack() as stack:
            with self._backend.meter.unseen():
                for state in self._initial:
                    stack.enter_context(state.rewound(owned))
            yield

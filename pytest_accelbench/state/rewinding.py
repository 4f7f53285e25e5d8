"""Have every call start from the state that the first one found."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from ..backends.base import Backend
from .inputs import Inputs
from .objects import walk
from .state import State

__tracebackhide__ = True


def state_holder(fn: Callable[..., Any]) -> object:
    """Return `fn` if it holds a module or a tensor. Any other, such as a counter of calls, is like a closure."""
    return fn if any(isinstance(node.value, torch.nn.Module | torch.Tensor) for node in walk(fn)) else None


class Rewinder:
    def __init__(self, fn: Callable[..., Any], inputs: Inputs, backend: Backend, *, stepped: bool, grads: bool) -> None:
        self._holder = state_holder(fn)
        self._inputs = inputs
        self._backend = backend
        self._options = {"stepped": stepped, "grads": grads}
        #: The function's and the arguments', before the first call.
        self._first: list[State] = []
        #: Those that `restore` goes back to.
        self._current: list[State] = []
        #: That of the arguments which `setup=` last made.
        self._fresh: State | None = None

    def _states(self, *, weights: bool) -> list[State]:
        with self._backend.meter.unseen():
            roots = {"self": self._holder}, self._inputs.by_name(self._inputs.detached)
            return [State(each, weights=weights, **self._options) for each in roots]

    @contextmanager
    def first_call(self) -> Iterator[None]:
        """Learn what the call in the block changes, and put it back."""
        self._first = self._current = self._states(weights=True)
        try:
            yield
            with self._backend.meter.unseen():
                for state in self._first:
                    state.learn(refuse=self._inputs.fresh is None)
                    state.undo()
        except Exception:
            with suppress(Exception):  # A device that has failed may refuse this too.
                self.restore()
            raise

    @contextmanager
    def single_call(self) -> Iterator[None]:
        """Put back all that the call in the block changes, whatever state it starts from."""
        if self._inputs.writes_leaves:
            self._inputs.allow_writes()
        self._current = self._states(weights=any(state.writes_weights for state in self._first))
        try:
            yield
            with self._backend.meter.unseen():
                for state in self._current:
                    state.learn(refuse=not (self._first or self._inputs.fresh))
        finally:
            self.restore()
            self._current = self._first

    @property
    def idle(self) -> bool:
        """Tell whether a call leaves nothing to do before the next."""
        inputs = self._inputs
        return not (inputs.fresh or inputs.writes_leaves or any(state.changes for state in self._first))

    @property
    def replayable(self) -> bool:
        return self._inputs.fresh is None and all(state.replayable for state in self._first)

    @property
    def moves_tensors(self) -> bool:
        return any(state.moves_tensors for state in self._first)

    def undo(self) -> None:
        """Undo the latest call."""
        own, given = self._first
        own.undo()
        if self._fresh:
            self._fresh.restore(going_on=False)
            self._fresh = None
        elif self._inputs.fresh is None:
            given.undo()

    def next_call(self) -> None:
        self.undo()
        inputs, given = self._inputs, self._first[1]
        inputs.renew()
        if inputs.fresh and given.changes:  # `setup=` may hand out the same objects again.
            roots = inputs.by_name(inputs.detached)
            self._fresh = State(roots, weights=given.writes_weights, on_host=False, **self._options)

    def restore(self, owned: Collection[int] = ()) -> None:
        """Put everything back, but for the steps and statistics in the tensors whose ids are `owned`."""
        with self._backend.meter.unseen():
            for state in self._current:
                state.restore(owned=owned)

    @contextmanager
    def rewound(self, owned: Collection[int]) -> Iterator[None]:
        """Go back to before the first call. The `owned` tensors get their steps and statistics back afterwards."""
        with ExitStack() as stack:
            with self._backend.meter.unseen():
                for state in self._first:
                    stack.enter_context(state.rewound(owned))
            yield

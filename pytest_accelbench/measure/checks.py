"""One implementation's check against one reference: on its first call, and again after the samples."""

import inspect
import types
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from .._compat.dynamo import force_eager
from .._compat.torch import new_memory_poisoned
from ..errors import AccelError
from .accuracy import SEED, Expectation, disagreement
from .comparison import Problem
from .effects import Effects, observe
from .objects import closure_of, walk
from .seeding import seeded
from .step import Step, Upstream
from .tensors import same_bits
from .variations import OF_FLOATS, OF_INTEGERS, OF_ONE_INPUT, Variation

__tracebackhide__ = True

_CALLS_DEEP = 3
_RANDOM = (
    "Under another seed {} disagrees with itself. Both sides start from one seed, so they have to draw the same "
    "random numbers in the same order. Otherwise, pass the numbers as an argument."
)
_STALE = "It may remember an answer, reuse a workspace without clearing it, or leave memory unwritten."


@dataclass(frozen=True)
class _Trial:
    problems: list[Problem]
    #: The keys of the reference's results that differ from its first.
    moved: set[str]


@dataclass
class Check:
    expectation: Expectation
    step: Step
    #: Maps a tensor of the user's to the one that the call uses.
    placed: Callable[[torch.Tensor], torch.Tensor]
    #: The reference's later runs, shared by implementations that have the same arguments.
    known: dict[object, Expectation] = field(default_factory=dict)
    #: The reference is the test's own, and may return a result that it has stored.
    may_be_stored: bool = True
    #: The reference is the implementation itself: the first of a comparison, which may remember as any other may.
    is_own: bool = False
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._captured = _captured_tensors(self.step.fn)
        self._ours: Upstream = {}
        self._theirs: Upstream = {}
        self._compiled = False
        self._own_output: dict[str, torch.Tensor] = {}

    def _on_any_rank(self, condition: object) -> bool:
        return bool(self.expectation.reference.agree(float(bool(condition))))

    def first(self, effects: Effects) -> None:
        expectation = self.expectation
        problems, left_out = expectation.compare(effects, self.placed, is_own=self.is_own)
        if problems:
            advice = _RANDOM.format(expectation.label) if expectation.is_random else ""
            raise disagreement(f"The result disagrees with {expectation.label}:", problems, advice)
        if self.is_own:
            self._own_output = effects.output.arrays
        elif left_out:
            more = f", and {len(left_out) - 4} more" if len(left_out) > 4 else ""
            self.notes.append(f"not compared with {expectation.label}: {', '.join(left_out[:4])}{more}")
        if self.step.mode.backward:
            pairs = expectation.comparison(effects, {}).output_pairs() or {}
            for number, (ours, theirs) in enumerate(pairs.items()):
                if ours in effects.differentiable and theirs in expectation.effects.differentiable:
                    self._ours, self._theirs = {**self._ours, ours: number}, {**self._theirs, theirs: number}

    def again(self, *, compiled: bool) -> None:
        """Check with other values, and with a random upstream gradient on every output, whatever the loss."""
        self._compiled = compiled
        try:
            self._with_other_values()
        except AccelError:
            raise
        except Exception as error:
            if not self._ours:
                raise
            self.notes.append(f"backward was checked only from the loss, since from every output it fails: {error}")
            self._ours = self._theirs = {}
            self._with_other_values()
        if compiled and not self.step.mode.backend.lazy:
            self._for_unwritten_memory()

    def _with_other_values(self) -> None:
        failed: list[Problem] = []
        if self._passes_any(OF_FLOATS, failed) or (not failed and self._passes_any(OF_INTEGERS, failed)):
            return
        label = self.expectation.label
        # A kernel that was handed packed weights beforehand does not follow the argument that the reference reads.
        keeps_tensors = self._on_any_rank(_captured_tensors(self.step.fn).keys() - self._captured.keys())
        if failed and (keeps_tensors or not self._passes_any(OF_ONE_INPUT, list(failed))):
            raise disagreement(f"Called again with other values, the result disagrees with {label}:", failed, _STALE)
        if (trial := self._trial(None)) and trial.problems:
            raise disagreement(f"Called again, the result disagrees with {label}:", trial.problems, _STALE)
        if keeps_tensors and self.is_own and OF_FLOATS[0].targets(self.step.inputs):
            # The first of a comparison is its own reference, so both sides may have remembered.
            raise AccelError(f"Called again with other values, the result is the same as before.\n{_STALE}")
        if failed:
            self.notes.append(f"it follows only some of its inputs: with all of them changed, {failed[0].text}")
        elif self.step.inputs.leaves:
            self.notes.append(f"checked on the given values alone, since {label} has no other answer for others")

    def _passes_any(self, variations: Iterable[Variation], failed: list[Problem]) -> bool:
        """Try variations until one agrees, having moved all that disagreed before. `failed` gets those problems."""
        for variation in variations:
            if not self._on_any_rank(variation.targets(self.step.inputs)):
                continue
            trial = None
            with suppress(Exception):  # The values may be ones that the function refuses.
                trial = self._trial(variation)
            if self._on_any_rank(trial is None) or trial is None:
                continue
            informative = any(not key.startswith("the gradient of ") for key in trial.moved)
            if not self._on_any_rank(informative or not self.may_be_stored):
                continue
            if self._on_any_rank(trial.problems):
                failed[:] = failed or trial.problems or [Problem("output", "another rank disagrees")]
            elif not self._on_any_rank(not informative or any(each.key not in trial.moved for each in failed)):
                return True
        return False

    def _trial(self, variation: Variation | None) -> _Trial | None:
        """Run both sides. Return `None` if the reference has no answer for these values."""
        step, first = self.step, self.expectation
        step.inputs.renew()
        key = variation, tuple(self._theirs.items())
        with variation.applied(step.inputs, step.mode.backend) if variation else nullcontext():
            if step.inputs.fresh or key not in self.known:
                self.known[key] = first.again(step.inputs.placed, self._theirs)
            expectation = self.known[key]
            if variation and self._on_any_rank(expectation.differences(expectation.effects)):  # NaN.
                return None
            effects = self._call(poisoned=not self._compiled)
            problems, _ = expectation.compare(effects, self.placed, is_own=self.is_own)
        moved = first.moved_in(expectation.effects)
        # As its own judge, a kernel that remembers would excuse itself, so this needs no allowance.
        now, before = effects.output.arrays, self._own_output
        stale = [path for path in before if path in moved and path in now and same_bits(now[path], before[path])]
        return _Trial(problems or [Problem(path, f"{path} is the same as before") for path in stale], moved)

    def _call(self, *, poisoned: bool) -> Effects:
        step, backend = self.step, self.step.mode.backend
        with ExitStack() as stack:
            stack.enter_context(backend.meter.unseen())
            stack.enter_context(step.rewinder.single_call())
            stack.enter_context(seeded(SEED, backend))
            if poisoned and not backend.lazy:
                stack.enter_context(force_eager())
                stack.enter_context(new_memory_poisoned())
            stack.callback(step.forget)
            return observe(step, lambda: step.call(self._ours, eager=poisoned), trainable=not step.mode.steps)[1]

    def _for_unwritten_memory(self) -> None:
        """Look for NaN in an eager call. Compiled code allocates for itself, and would compile again if poisoned."""
        self.step.inputs.renew()
        try:
            poisoned = self._call(poisoned=True)
        except Exception as error:  # It may not fit uncompiled.
            self.notes.append(f"not checked for unwritten memory, since it fails uncompiled: {error!s:.200}")
            return
        for name, tensor in _results(poisoned).items():
            if _is_poisoned(tensor) and not any(map(_is_poisoned, _results(self.expectation.effects).values())):
                raise AccelError(f"Part of {name} is never written: it holds what torch.empty was made to return.")


def _results(effects: Effects) -> dict[str, torch.Tensor]:
    return effects.output.arrays | {f"the gradient of {name}": grad for name, grad in effects.grads.items()}


def _is_poisoned(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return tensor.itemsize > 1 and bool((tensor == torch.iinfo(tensor.dtype).max).any())


def _captured_tensors(fn: Callable[..., Any]) -> dict[int, torch.Tensor]:
    """Return the tensors that a function can reach through its closure and its globals, by id."""
    nodes = {id(node.value): node.value for node in walk(fn)}
    latest = nodes
    for _ in range(_CALLS_DEEP):
        roots = [_reached_by(each) for each in latest.values() if inspect.isfunction(each)]
        latest = {id(node.value): node.value for node in walk(roots) if id(node.value) not in nodes}
        nodes = nodes | latest
    return {identity: each for identity, each in nodes.items() if isinstance(each, torch.Tensor)}


def _reached_by(function: types.FunctionType) -> object:
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    return closure_of(function), vars(function), function.__defaults__, named

"""One implementation's check against one reference: on its first call, and again after the samples."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace

import torch

from .._compat.dynamo import force_eager
from .._compat.torch import new_memory_poisoned
from .._util.units import first_few
from ..call.seeding import seeded
from ..call.step import Step, Upstream
from ..errors import AccelError
from ..state.tensors import same_bits
from .captured import Captured
from .differences import Comparison, Problem
from .effects import Effects, observe, tensors_of
from .reference import SEED, Expectation, disagreement
from .variations import OF_EACH_INPUT, OF_FLOATS, OF_INTEGERS, Variation, holding
from .workspaces import Filling, fillings, only_overwrites, targets_of

__tracebackhide__ = True

_RANDOM = (
    "Under another seed {} disagrees with itself. Both sides start from one seed, so they have to draw the same "
    "random numbers in the same order. Otherwise, pass the numbers as an argument."
)
_STALE = "It may remember an answer, reuse a workspace without clearing it, or leave memory unwritten."
_KEPT = "Compute it in every call. Pack weights before the measurement."
_SKIPPED = (
    "It ignores every input of a product in {} ({}), so it may remember that product. Give both sides its result."
)
_UNCLEARED = "Clear a workspace within the call, and write every element of an output."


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
        self._captured = Captured(self.step.fn)
        self._fillings: list[Filling] = []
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
            self.notes.append(f"not compared with {expectation.label}: {first_few(left_out, 4)}")
        self._fillings = fillings(effects, expectation.effects, expectation.reads)
        if self.step.mode.backward:
            pairs = expectation.comparison(effects, {}).output_pairs() or {}
            for number, (ours, theirs) in enumerate(pairs.items()):
                if ours in effects.differentiable and theirs in expectation.effects.differentiable:
                    self._ours, self._theirs = {**self._ours, ours: number}, {**self._theirs, theirs: number}
                elif theirs in expectation.effects.differentiable:
                    self.notes.append(f"{ours} is detached, and has a gradient in {expectation.label}")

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
        self._with_used_memory()
        if compiled and not self.step.mode.backend.lazy:
            self._for_unwritten_memory()

    def _with_other_values(self) -> None:
        label = self.expectation.label
        failed: list[Problem] = []
        agrees = self._passes_any(OF_FLOATS, failed) or (not failed and self._passes_any(OF_INTEGERS, failed))
        self._for_remembered_values(failed)
        if agrees:
            if failed:
                self.notes.append(f"it relies on something in the given values: with others, {failed[0].text}")
            return
        if failed:
            self._for_packed_weights(failed)
        if (trial := self._trial(None)) and trial.problems:
            raise disagreement(f"Called again, the result disagrees with {label}:", trial.problems, _STALE)
        if (
            self.is_own
            and self._on_any_rank(self._captured.has_new_tensors())
            and OF_FLOATS[0].targets(self.step.inputs)
        ):
            # The first of a comparison is its own reference, so both sides may have remembered.
            raise AccelError(f"Called again with other values, the result is the same as before.\n{_STALE}")
        if failed:
            self.notes.append(f"it follows only some of its inputs: with all of them changed, {failed[0].text}")
        elif self.step.inputs.leaves:
            self.notes.append(f"checked on the given values alone, since {label} has no other answer for others")

    def _for_packed_weights(self, failed: list[Problem]) -> None:
        """Fail, unless the call is like one whose weights were packed beforehand: it ignores them, and still works."""
        label = self.expectation.label
        follows, ignored = False, []
        for position, variations in enumerate(OF_EACH_INPUT):
            problems: list[Problem] = []
            if self._passes_any(variations, problems, owed=failed):
                follows = True
            elif problems:
                ignored.append(position)
        heading = f"Called again with other values, the result disagrees with {label}:"
        if not follows:
            raise disagreement(heading, failed, _STALE)
        product = None
        with suppress(Exception):  # The reference may refuse to be watched.
            product = self.expectation.reference.product_among(self.step.inputs.placed, ignored)
        if self._on_any_rank(product):
            raise disagreement(heading, failed, _SKIPPED.format(label, product or "on another rank"))

    def _for_remembered_values(self, failed: list[Problem]) -> None:
        """Fail if the result depends on what earlier calls have kept. A constant table is made again, the same."""
        if not self._on_any_rank(self._captured.changed()):
            return
        step = self.step
        for variation in (*(OF_FLOATS if failed else ()), *OF_INTEGERS):
            if not self._on_any_rank(variation.targets(step.inputs)):
                continue
            step.inputs.renew()
            try:
                with variation.applied(step.inputs, step.mode.backend):
                    problems = self._changed_by_forgetting()
            except Exception:  # It may refuse the values, or to start again.
                problems = failed if variation is OF_FLOATS[0] and self._captured.has_new_tensors() else []
            if self._on_any_rank(problems):
                heading = "Called again with other values, the result depends on what an earlier call has kept:"
                raise disagreement(heading, problems, _KEPT)

    def _changed_by_forgetting(self) -> list[Problem]:
        def differences(one: Effects, other: Effects) -> list[Problem]:
            tolerance = replace(self.expectation.reference.tolerance, rtol=None, atol=None)
            return Comparison("a first call", one, other, None, tolerance, other.parameters).problems()

        remembering, repeated = self._call(poisoned=True), self._call(poisoned=True)
        with self._captured.forgotten():
            anew = self._call(poisoned=True)
        unsteady = {problem.key for problem in differences(repeated, remembering)}
        workspaces = (anew.writes.keys() | remembering.writes.keys()) - self.expectation.effects.writes.keys()
        left_out = unsteady | (workspaces - anew.in_place)
        return [each for each in differences(remembering, anew) if not (each.is_detail or each.key in left_out)]

    def _with_used_memory(self) -> None:
        """Fail if the call needs zeros in a workspace, or in an argument that the reference only writes."""
        label = self.expectation.label
        for at in range(int(self.expectation.reference.agree(float(len(self._fillings))))):
            filling = self._fillings[at] if at < len(self._fillings) else {}
            problems: list[Problem] = []
            with suppress(Exception):  # The values may be ones that the function refuses.
                problems = self._filled_trial(filling)
            if self._on_any_rank(problems):
                names = ", ".join(map(self.expectation.effects.shown, filling))
                heading = f"Called again without zeros in {names}, the result disagrees with {label}:"
                raise disagreement(heading, problems, _UNCLEARED)

    def _filled_trial(self, filling: Filling) -> list[Problem]:
        step, first = self.step, self.expectation
        step.inputs.renew()
        clean = first.again(step.inputs.placed, self._theirs) if step.inputs.fresh or self._theirs else first
        targets = targets_of(filling, tensors_of(step))
        with holding(list(targets.values()), [filling[path] for path in targets], step.mode.backend):
            filled = first.again(step.inputs.placed, self._theirs)
            before, after = clean.effects.writes, filled.effects.writes
            outputs = {path for path in targets if only_overwrites(before.get(path), after.get(path))}
            if self._on_any_rank(clean.moved_in(filled.effects) - outputs):  # The reference depends on them too.
                return []
            return filled.compare(self._call(poisoned=not self._compiled), self.placed, is_own=self.is_own)[0]

    def _passes_any(self, variations: Iterable[Variation], failed: list[Problem], owed: Iterable[Problem] = ()) -> bool:
        """Try variations until one agrees, having moved all that is `owed` or in `failed`, which gets the problems."""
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
            elif not self._on_any_rank(
                not informative or any(each.key not in trial.moved for each in (*owed, *failed))
            ):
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

"""What the probes have in common: run the call and its reference again, and compare the two."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from .._compat.dynamo import force_eager
from .._compat.torch import new_memory_poisoned
from ..call.seeding import seeded
from ..call.step import Call, Step, Upstream
from ..errors import AccelError
from ..state.tensors import same_bits
from .captured import CapturedState
from .differences import EffectsDiff, Mismatch, ResultKey
from .effects import Effects, last_of, observe
from .reference import SEED, Expectation
from .variations import FLOAT_VARIATIONS, INTEGER_VARIATIONS, Variation, of_one_input

__tracebackhide__ = True

STALE_ADVICE = "It may remember an answer, reuse a workspace without clearing it, or leave memory unwritten."


@dataclass(frozen=True)
class Trial:
    """One more run of both sides."""

    mismatches: list[Mismatch]
    #: The reference's results that differ from those of its first run.
    changed: set[ResultKey]
    #: The call disagrees because it still gives the answer for the given values.
    gives_first_answer: bool


@dataclass(frozen=True)
class Agreement:
    """The result of trying several variations in turn. Without `found` or `mismatches`, none told anything."""

    #: The two sides agreed on one variation.
    found: bool
    #: From the first variation on which they disagreed.
    mismatches: list[Mismatch]
    #: The variations were of floating inputs.
    floating: bool
    #: In every disagreement, the call gave the answer for the given values.
    is_ignored: bool = False
    #: The variation that `mismatches` are from, if the two sides agreed on a later one.
    disagreed_on: Variation | None = None


@dataclass
class Trials:
    """Runs one implementation and its reference for the probes. Most fields are described in `Check`.

    Every run leaves the arguments and the module as it found them. Runs that several probes need are cached.
    With several ranks, all must make the same runs, so a probe branches only through `on_any_rank`.
    """

    expectation: Expectation
    step: Step
    placed: Callable[[torch.Tensor], torch.Tensor]
    captured: CapturedState
    reference_runs: dict[object, Expectation]
    reference_may_be_stored: bool
    is_own: bool
    is_same_function: bool
    notes: list[str]
    compiled: bool = False
    #: The first call stored its result or a gradient in its inputs.
    overwrites_inputs: bool = False
    #: A whole probe could not be made.
    is_incomplete: bool = False
    #: What the call raised on other values that the reference accepts.
    refusal: str | None = None

    def __post_init__(self) -> None:
        self._our_upstream: Upstream = {}
        self._their_upstream: Upstream = {}
        self._first_output: dict[str, torch.Tensor] = {}
        self._overwritten_zeros: dict[str, torch.Tensor] = {}
        self._each_input_varied: dict[bool, list[Agreement]] = {}

    def record_first_call(self, effects: Effects) -> None:
        """Keep what later runs need from the first call, and give each output a random upstream gradient."""
        self._overwritten_zeros = effects.overwritten_zeros()
        self.overwrites_inputs = bool(effects.in_place or effects.donated & effects.writes.keys())
        if self.is_own:
            self._first_output = effects.output.arrays
        if not self.step.mode.backward:
            return
        pairs = self.expectation.diff(effects, {}).output_pairs() or {}
        for number, (ours, theirs) in enumerate(pairs.items()):
            if theirs not in self.expectation.effects.differentiable:
                continue
            if ours in effects.differentiable:
                self._our_upstream = {**self._our_upstream, ours: number}
                self._their_upstream = {**self._their_upstream, theirs: number}
            else:
                self.note(f"{ours} is detached, and has a gradient in {self.label}")

    @property
    def label(self) -> str:
        return self.expectation.label

    @property
    def has_upstream(self) -> bool:
        """Tell whether backward starts from every output, which makes gradients differ from the first call's."""
        return bool(self._their_upstream)

    def zeros_only_the_call_overwrites(self) -> dict[str, torch.Tensor]:
        """Return what the first call left in zeroed tensors that the reference does not write, counters aside."""
        return {
            path: after
            for path, after in self._overwritten_zeros.items()
            if path not in self.expectation.effects.writes and (after.numel() != 1 or after.is_floating_point())
        }

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_skipped(self, what: str, cause: Exception | str, *, may_retry: bool = False) -> None:
        """Record why a probe was not made. With `may_retry`, the caller sets `is_incomplete` if every try fails."""
        reason = cause if isinstance(cause, str) else f"that raises {described(cause)}"
        self.note(f"not checked {what}, since {reason}")
        self.is_incomplete |= not may_retry

    def on_any_rank(self, condition: object) -> bool:
        return self.expectation.reference.on_any_rank(condition)

    def most_on_any_rank(self, count: int) -> int:
        return int(self.expectation.reference.agree(float(count)))

    def call(self, *, eager: bool = False, calls: int = 1, under: AbstractContextManager[Any] | None = None) -> Effects:
        """Call the implementation, `calls` times in a row. Unless it runs compiled, new memory is filled with NaN."""
        step, backend = self.step, self.step.mode.backend
        eager = eager or not self.compiled

        def make_call() -> Call:
            with under or nullcontext():
                return last_of(calls, lambda: step.call(self._our_upstream, eager=eager))

        with ExitStack() as stack:
            stack.enter_context(backend.meter.unseen())
            stack.enter_context(step.rewinder.single_call())
            stack.enter_context(seeded(SEED, backend))
            if eager and not backend.lazy:
                stack.enter_context(force_eager())
                stack.enter_context(new_memory_poisoned())
            stack.callback(step.drop_results)
            return observe(step, make_call, trainable=not step.mode.steps)[1]

    def run_reference(self, *, calls: int = 1) -> Expectation:
        """Run the reference on the values that the arguments hold now."""
        return self.expectation.rerun(self.step.inputs.placed, self._their_upstream, calls)

    def compare(self, expectation: Expectation, effects: Effects) -> list[Mismatch]:
        return expectation.compare(effects, self.placed, is_own=self.is_own)[0]

    def between_calls(self, usual: Effects, repeated: Effects, other: Effects) -> list[Mismatch]:
        """Return how `other` differs from `usual`, leaving out workspaces and whatever differs in `repeated` too."""

        def mismatches(one: Effects, baseline: Effects) -> list[Mismatch]:
            tolerance = replace(self.expectation.reference.tolerance, rtol=None, atol=None)
            return EffectsDiff("another call", one, baseline, None, tolerance, baseline.parameters).mismatches()

        workspaces = (other.writes.keys() | usual.writes.keys()) - self.expectation.effects.writes.keys()
        left_out = {each.key for each in mismatches(repeated, usual)} | set(map(ResultKey, workspaces - other.in_place))
        return [each for each in mismatches(usual, other) if not (each.is_detail or each.key in left_out)]

    def run_both(self, variation: Variation | None) -> Trial | None:
        """Run both sides on varied values, or on the given ones. Return `None` if the reference gives NaN for them."""
        step = self.step
        step.inputs.renew()
        key = variation, tuple(self._their_upstream.items())
        with variation.applied(step.inputs, step.mode.backend) if variation else nullcontext():
            if step.inputs.fresh or key not in self.reference_runs:
                self.reference_runs[key] = self.run_reference()
            expectation = self.reference_runs[key]
            if variation and self.on_any_rank(expectation.differences(expectation.effects)):  # Only NaN differs.
                return None
            try:
                effects = self.call()
            except Exception as error:
                if variation and not step.mode.backend.is_out_of_memory(error):
                    self.refusal = described(error)
                raise
            mismatches = self.compare(expectation, effects)
        changed = self.expectation.changed_in(expectation.effects)
        is_first = bool(mismatches) and all(each.key.is_gradient for each in self.compare(self.expectation, effects))
        return Trial(mismatches or self._stale_outputs(effects, changed), changed, is_first)

    def _stale_outputs(self, effects: Effects, changed: set[ResultKey]) -> list[Mismatch]:
        """Compare bits, for a call that is its own reference: a remembered answer would widen its own allowance."""
        now = effects.output.arrays
        return [
            Mismatch(ResultKey(path), f"{path} is the same as before")
            for path, before in self._first_output.items()
            if ResultKey(path) in changed and path in now and same_bits(now[path], before)
        ]

    def find_agreement(self, variations: Sequence[Variation], must_change: Collection[Mismatch] = ()) -> Agreement:
        """Try variations until the two sides agree on one.

        An agreement proves nothing about a result that the variation leaves as it was. So it counts only if the
        variation changes every result that is in `must_change`, or that an earlier variation found wrong.
        """
        mismatches: list[Mismatch] = []
        disagreed_on: Variation | None = None
        floating, is_ignored, has_raised = variations[0].floating, True, False
        for variation in variations:
            if not self.on_any_rank(variation.targets(self.step.inputs)):
                continue
            try:
                trial = self.run_both(variation)
            except Exception as error:  # Either side may refuse these values.
                self.note_skipped("with some other values", error, may_retry=True)
                trial, has_raised = None, True
            if self.on_any_rank(trial is None) or trial is None:
                continue
            # Gradients change in any case, with the new upstream gradient.
            has_effect = any(not key.is_gradient for key in trial.changed)
            if not self.on_any_rank(has_effect or not self.reference_may_be_stored):
                continue
            if self.on_any_rank(trial.mismatches):
                mismatches = mismatches or trial.mismatches or [Mismatch(ResultKey("output"), "another rank disagrees")]
                disagreed_on = disagreed_on or variation
                is_ignored = is_ignored and trial.gives_first_answer
                continue
            is_proof = has_effect and all(each.key in trial.changed for each in (*must_change, *mismatches))
            if not self.on_any_rank(not is_proof):
                return Agreement(True, mismatches, floating, disagreed_on=disagreed_on)
        self.is_incomplete |= has_raised and not mismatches
        return Agreement(False, mismatches, floating, is_ignored=bool(mismatches) and is_ignored)

    @cached_property
    def all_inputs_varied(self) -> Agreement:
        """The result of varying all floating inputs together, or the integer ones if that tells nothing."""
        earlier_notes, was_incomplete = list(self.notes), self.is_incomplete
        agreement = self._vary_all_inputs()
        if not (agreement.found or agreement.mismatches) and (error := self._upstream_error()):
            self.notes[:] = earlier_notes  # The errors came from backward, and not from the values.
            self.is_incomplete, self.refusal = was_incomplete, None
            self.note(f"backward was checked only from the loss, since from every output it raises {described(error)}")
            self._our_upstream = self._their_upstream = {}
            return self._vary_all_inputs()
        return agreement

    def _vary_all_inputs(self) -> Agreement:
        floats = self.find_agreement(FLOAT_VARIATIONS)
        return floats if floats.found or floats.mismatches else self.find_agreement(INTEGER_VARIATIONS)

    def _upstream_error(self) -> Exception | None:
        """Return what backward from every output raises, as it does if an auxiliary output has no derivative."""
        try:
            if self.has_upstream:
                self.run_both(None)
        except AccelError:
            raise
        except Exception as error:
            return error
        return None

    def each_input_varied(self, *, floating: bool) -> list[Agreement]:
        """Return the result of varying each floating input alone, or each of the others."""
        if floating not in self._each_input_varied:
            together = self.all_inputs_varied
            must_change = together.mismatches if together.floating == floating else ()
            count = len((FLOAT_VARIATIONS if floating else INTEGER_VARIATIONS)[0].targets(self.step.inputs))
            self._each_input_varied[floating] = [
                self.find_agreement(of_one_input(at, floating=floating), must_change)
                for at in range(self.most_on_any_rank(count))
            ]
        return self._each_input_varied[floating]


def described(error: Exception) -> str:
    """Return an error's type and the start of its first line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.200}".removesuffix(": ")

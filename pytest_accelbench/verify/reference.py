"""Run a reference function, and keep its results to compare calls with."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from .._compat.dynamo import force_eager
from .._compat.torch import OperatorSpy, new_memory_poisoned
from ..backends.base import Backend
from ..backends.cpu import CpuBackend
from ..call.mode import Mode
from ..call.precision import Precision
from ..call.seeding import seeded
from ..call.step import Step, Upstream
from ..errors import AccelError
from ..state.inputs import Arguments, Inputs
from ..state.objects import listed_tensors
from ..state.placing import Placer
from .captured import CapturedState
from .differences import EffectsDiff, Mismatch, ResultKey
from .effects import Effects, last_of, observe, tensors_of
from .lineage import Lineage, Operation
from .tolerance import Tolerance
from .variations import all_targets

__tracebackhide__ = True

#: Both sides of a check start from this seed. It differs from the case's seed, which drew the inputs.
SEED = 12345


def host() -> Backend:
    """Return a CPU backend, to run a reference away from the case's device."""
    backend = CpuBackend("cpu")
    with backend.opened(None):
        return backend


@dataclass(frozen=True)
class Reference:
    """A function to check against. Each run is eager, on its own copy of the weights and inputs."""

    #: What messages call it.
    label: str
    fn: Callable[..., Any]
    mode: Mode
    on: Backend
    #: Returns the largest of every rank's values. Each branch goes through it, so that all ranks make the same runs.
    agree: Callable[[float], float]
    rtol: float | None = None
    atol: float | None = None
    #: Its arguments come from `setup=`.
    has_setup: bool = False
    #: How many calls a run makes, with nothing put back between them. The last one gives the output.
    calls: int = 1

    def on_any_rank(self, condition: object) -> bool:
        return bool(self.agree(float(bool(condition))))

    @contextmanager
    def _step(self, arguments: Arguments, backend: Backend, precision: str, seed: int) -> Iterator[Step]:
        mode = dataclasses.replace(self.mode, backend=backend, precision=Precision(precision, backend), optimizer=None)
        placer = Placer(backend.device, mode.precision.cast_dtype, always_copy=True, lazy=backend.lazy)
        with ExitStack() as stack:
            stack.enter_context(self.mode.backend.meter.unseen())
            stack.enter_context(force_eager())
            given = self.fn, arguments
            if precision == "fp64" and backend.device_type == "cpu" != self.mode.backend.device_type:
                given = Placer(backend.device, None)(given)  # Placing casts first, and the device may have no float64.
            fn, placed = placer(given)
            backend.wait((fn, placed))  # On XLA, a copy has no memory of its own until then.
            fresh = (lambda: placed) if self.has_setup else None
            step = Step(fn, fn, Inputs(fn, placed, fresh, differentiate=mode.backward), mode)
            stack.callback(step.close)
            stack.enter_context(step.rewinder.single_call())
            stack.enter_context(seeded(seed, backend))
            if not backend.lazy:
                stack.enter_context(new_memory_poisoned())
            yield step

    def _observe(self, step: Step, upstream: Upstream | None) -> Effects:
        return observe(step, lambda: last_of(self.calls, lambda: step.call(upstream)), trainable=not self.mode.steps)[1]

    def run(self, arguments: Arguments, upstream: Upstream | None = None, seed: int = SEED) -> Effects:
        with self._step(arguments, self.on, self.mode.precision.name, seed) as step:
            return self._observe(step, upstream)

    def judge(self, arguments: Arguments, upstream: Upstream | None = None) -> Effects | None:
        """Run in float64, on the device or else on the host. Return `None` if neither can."""
        for backend in (self.on, host()) if self.on.device_type != "cpu" else (self.on,):
            with (
                suppress(RuntimeError, TypeError, ValueError, AssertionError, KeyError),  # It may have no float64.
                self._step(arguments, backend, "fp64", SEED) as step,
            ):
                return self._observe(step, upstream)
        return None

    def paths_used(self, arguments: Arguments) -> set[str]:
        """Return the paths of the tensors that the reference passes to an operator."""
        used: set[int] = set()

        def seen(operator: Any, args: Any, kwargs: Any, result: Any) -> None:
            used.update(map(id, listed_tensors((args, kwargs))))

        with self._step(arguments, self.on, self.mode.precision.name, SEED) as step:
            tensors = tensors_of(step)
            with OperatorSpy(seen), torch.no_grad(), step.mode.precision.autocast():
                step.fn(*step.inputs.args, **step.inputs.kwargs)
        return {path for path, tensor in tensors.items() if id(tensor) in used}

    def operations(self, arguments: Arguments, sizes_to_keep: Collection[int] = ()) -> list[Operation]:
        """Return what the reference's forward computes from its inputs, which are numbered as in `all_targets`."""
        backend = host() if self.on.lazy else self.on  # Tensors are traced by address, and lazy ones have none.
        with self._step(arguments, backend, self.mode.precision.name, SEED) as step:
            lineage = Lineage(all_targets(step.inputs), sizes_to_keep)
            with OperatorSpy(lineage.seen), torch.no_grad(), step.mode.precision.autocast():
                step.fn(*step.inputs.args, **step.inputs.kwargs)
        return lineage.operations

    @cached_property
    def tolerance(self) -> Tolerance:
        precision = self.mode.precision
        coarse = 2**-10 if precision.name == "tf32" else 0.0
        if precision.autocasts:
            coarse = torch.finfo(precision.dtype).eps
        backend = self.mode.backend  # Only CUDA's float64 is known to be both there and right.
        return Tolerance(coarse, self.rtol, self.atol, on=backend if backend.device_type == "cuda" else None)


class Expectation:
    """A reference's results for certain arguments, and the comparison of a call's results with them.

    The constructor runs the reference under two seeds, to learn whether it is random, and then in float64.
    """

    def __init__(self, reference: Reference, arguments: Arguments) -> None:
        self.reference = reference
        self.label = reference.label
        self._arguments = arguments
        self._upstream: Upstream | None = None
        self._unstable: set[ResultKey] = set()
        self._paths_used: set[str] | None = None
        #: What the reference's function held before it ever ran.
        self.captured = CapturedState(reference.fn)
        self.effects = reference.run(arguments)
        reseeded = self.differences(reference.run(arguments, seed=SEED + 1))
        if reference.on_any_rank(reseeded):
            mismatches = self.differences(reference.run(arguments))
            self._unstable = {mismatch.key for mismatch in mismatches if mismatch.is_detail}
            if mismatch := next((each for each in mismatches if not each.is_detail), None):
                raise AccelError(
                    f"{self.label} disagrees with itself, so it cannot judge anything: on a second run, "
                    f"{mismatch.text}. Remove NaN from it, and randomness or state that a seed does not control."
                )
        #: The reference's results depend on the seed.
        self.is_random = reference.on_any_rank(any(each.key not in self._unstable for each in reseeded))
        self._judge: Effects | None = self._run_judge()
        self._is_judged = True

    def rerun(self, arguments: Arguments, upstream: Upstream | None, calls: int = 1) -> "Expectation":
        """Return the expectation for other values. Keep them in the arguments: `compare` may run float64 on them."""
        other = copy.copy(self)
        other._arguments, other._upstream, other._is_judged, other._judge = arguments, upstream, False, None
        other.reference = dataclasses.replace(self.reference, calls=calls)
        other.effects = other.reference.run(arguments, upstream)
        return other

    def _run_judge(self) -> Effects | None:
        judge = self.reference.judge(self._arguments, self._upstream)
        if judge and self.is_random:
            # In float64 it may draw other numbers, and its distance would then pass for the reference's own error.
            wide = dataclasses.replace(self.reference.tolerance, rtol=None, atol=None)
            if EffectsDiff(self.label, judge, self.effects, None, wide, self.effects.parameters).mismatches():
                return None
        return judge

    def differences(self, other: Effects) -> list[Mismatch]:
        """Return where another run of the reference differs from this one."""
        return self.diff(other, self.effects.parameters).mismatches()

    def changed_in(self, other: Effects) -> set[ResultKey]:
        """Return the keys of the results that another run changes by more than rounding would."""
        diff = self.diff(other, self.effects.parameters)
        diff.tolerance = dataclasses.replace(diff.tolerance, floors_without_judge=1)
        return {mismatch.key for mismatch in diff.mismatches()}

    def diff(self, actual: Effects, parameters: dict[str, torch.Tensor], judge: Effects | None = None) -> EffectsDiff:
        tolerance = self.reference.tolerance
        return EffectsDiff(self.label, actual, self.effects, judge, tolerance, parameters, self.reads, self._unstable)

    def reads(self, path: str) -> bool:
        """Tell whether the reference passes the tensor at `path` to an operator."""
        if self._paths_used is None:
            self._paths_used = self.reference.paths_used(self._arguments)
        return path in self._paths_used

    def compare(
        self, actual: Effects, placed: Callable[[torch.Tensor], torch.Tensor], *, is_own: bool = False
    ) -> tuple[list[Mismatch], list[str]]:
        """Return the disagreements, and what could not be compared.

        `placed` maps a user's tensor to the call's. A call that `is_own` reference is not held to `rtol` and `atol`.
        """
        parameters = {name: placed(tensor) for name, tensor in self.effects.parameters.items()}
        if not self._is_judged:
            diff = self.diff(actual, parameters)
            diff.tolerance = dataclasses.replace(diff.tolerance, floors_without_judge=1)
            # A result this close to the reference's passes whatever float64 gives, which saves that slow run.
            if not self.reference.on_any_rank(diff.mismatches()):
                return [], diff.not_compared
            self._judge, self._is_judged = self._run_judge(), True
        diff = self.diff(actual, parameters, self._judge)
        mismatches = diff.mismatches()
        if mismatches and is_own:
            diff.tolerance = dataclasses.replace(diff.tolerance, rtol=None, atol=None)
            mismatches = diff.mismatches()
        return mismatches, list(dict.fromkeys(diff.not_compared))

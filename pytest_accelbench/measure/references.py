"""Choose what each implementation is checked against, and whose weights it runs with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..backends.base import Backend
from ..call.step import Step
from ..errors import AccelError
from ..state.inputs import Arguments
from ..state.objects import modules_in
from ..state.placing import Placer
from ..state.weights import with_weights_of
from ..verify.checks import Check
from ..verify.reference import Expectation, Reference, host
from .config import MeasureConfig

__tracebackhide__ = True

Function = Callable[..., Any]


@dataclass(frozen=True)
class Baseline:
    """What the implementations of one measurement have in common."""

    #: The results that they must agree with.
    expectation: Expectation | None = None
    #: The function whose modules' weights they run with.
    weights: Function | None = None
    #: The expectation is the eager run of the implementation that is being set up.
    is_own: bool = False


@dataclass
class References:
    """Sets up the checks of one measurement, one implementation after another.

    The baseline is the test's reference or, failing that, the first implementation that gets ready without an error.
    """

    config: MeasureConfig
    #: The implementations' keys, in order. A lone function has the key "".
    keys: list[str]
    reference: Function | None
    rtol: float | None
    atol: float | None
    #: The implementations are meant to agree, so they share weights.
    must_agree: bool
    #: Check each implementation against its own eager run too.
    verify: bool
    #: False sets up no checks. Weights are still shared, so that the calls do the same work either way.
    makes_checks: bool
    has_setup: bool

    def __post_init__(self) -> None:
        self._is_comparison = "" not in self.keys
        has_weights = self._is_comparison and any(modules_in(self.reference))
        self._baseline = Baseline(weights=self.reference if has_weights else None)
        self._later_runs: dict[object, Expectation] = {}

    def with_shared_weights(self, function: Function) -> Function:
        weights = self._baseline.weights
        return function if weights is None else with_weights_of(weights, function)

    def baseline_for(self, key: str, unplaced: Function, fn: Function, placed: Arguments) -> Baseline:
        """Return the baseline, filling in what it still lacks from this implementation, before that is first called."""
        expectation, weights, is_own = self._baseline.expectation, self._baseline.weights, False
        if self.makes_checks and not expectation:
            if self.reference is not None:
                reference = self.reference if weights is not None else with_weights_of(unplaced, self.reference)
                expectation = self._expect("the reference", self.config.placer()(reference), placed)
                self._baseline = Baseline(expectation, weights)  # It holds even if this implementation fails.
            elif self.must_agree and key != self.keys[-1]:
                expectation, is_own = self._expect(repr(key), fn, placed), True
        if self.must_agree and weights is None and self._is_comparison and any(modules_in(unplaced)):
            weights = Placer(None, None, always_copy=True)(unplaced)  # A copy from before any optimizer step.
        return Baseline(expectation, weights, is_own)

    def adopt(self, baseline: Baseline) -> None:
        """Hold the later implementations to this baseline. Call it once its implementation has got ready."""
        self._baseline = baseline

    def checks(self, baseline: Baseline, step: Step, placer: Placer, fn: Function, placed: Arguments) -> list[Check]:
        check, checks = partial(Check, step=step, placed=placer.placed), []
        if baseline.expectation:
            stored, is_own = self.reference is not None, baseline.is_own
            checks.append(check(baseline.expectation, known=self._later_runs, may_be_stored=stored, is_own=is_own))
        is_eager_on_cpu = self.config.compiler.is_eager and self.config.mode.backend.device_type == "cpu"
        if self.makes_checks and self.verify and not is_eager_on_cpu:
            checks.append(check(self._own_eager_run(fn, placed), is_same_function=True))
        return checks

    def _expect(self, label: str, fn: Function, placed: Arguments, on: Backend | None = None) -> Expectation:
        mode, agree = self.config.mode, self.config.coordination.agree
        reference = Reference(label, fn, mode, on or mode.backend, agree, self.rtol, self.atol, self.has_setup)
        return Expectation(reference, placed)

    def _own_eager_run(self, fn: Function, placed: Arguments) -> Expectation:
        if self.config.mode.backend.device_type != "cpu":
            try:  # The CPU is preferred, since a bug in the device's kernels would be in its eager run too.
                on_host = self._expect("its eager run on cpu", fn, placed, host())
                if not on_host.is_random:  # The CPU draws other random numbers than the device.
                    return on_host
            except (RuntimeError, TypeError, ValueError) as error:
                if self.config.compiler.is_eager:
                    raise AccelError(
                        f"--accel-verify cannot run this call on cpu ({error}). Give it using(reference=...)."
                    ) from error
        return self._expect("its eager run", fn, placed)

"""Measure one function, or several side by side: place, check, warm up, sample."""

import dataclasses
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import torch

from .._compat.torch import reset_dynamo
from .._util.stats import median_interval
from ..errors import AccelError
from ..results import Measurement
from .accuracy import Expectation, host
from .implementation import Implementation, MeasureConfig
from .inputs import Arguments, Snapshot, made_by
from .placing import Placer, modules_in, state_of
from .sampling import Facts, Timing, sample
from .weights import with_weights_of

__tracebackhide__ = True

Function = Callable[..., Any]


@dataclass(frozen=True)
class Measured:
    measurement: Measurement
    calls: int
    facts: Facts
    #: What its results were checked against.
    checked: list[str]

    def without_tensors(self) -> "Measured":
        return dataclasses.replace(self, measurement=dataclasses.replace(self.measurement, output=None, grads={}))


@dataclass
class Pipeline:
    config: MeasureConfig
    setup: Callable[[], Any] | None = None
    reference: Function | None = None
    rtol: float | None = None
    atol: float | None = None
    #: Check against the function's own eager run.
    verify: bool = False
    #: False makes one call of each function and takes no figures.
    timed: bool = True
    #: Where to write a key's profile.
    profile: Callable[[str], Path] | None = None
    #: Modules that belong to this test alone, and may be left changed.
    owned: Collection[torch.nn.Module] = ()
    #: What went wrong, by key. The other keys are still measured.
    errors: dict[str, BaseException] = field(default_factory=dict)

    def run(self, functions: Mapping[str, Function], given: Arguments) -> dict[str, Measured]:
        mode = self.config.mode
        if self.config.compiler != "eager":
            reset_dynamo()  # The test may have compiled the same function to get an expected value.
        with ExitStack() as self._stack, mode.precision.matmul_flags():
            self._given = given
            self._checked: dict[str, list[str]] = {}
            implementations = self._ready(functions)
            timings = self._sample(implementations) if self.timed else {}
            results = {}
            for implementation in implementations:
                if implementation.key not in self.errors:
                    with self._charged_to(implementation.key):
                        results[implementation.key] = self._result(implementation, timings.get(implementation.key))
        return self._with_speedups(results, next(iter(functions)))

    def _placer(self) -> Placer:
        mode = self.config.mode
        return Placer(mode.backend.device, mode.precision.cast_dtype)

    def _arguments(self) -> Arguments:
        return made_by(self.setup, self._given) if self.setup else self._given

    def _ready(self, functions: Mapping[str, Function]) -> list[Implementation]:
        mode, comparing = self.config.mode, "" not in functions
        arguments = self._arguments()
        shared = self._placer()(arguments) if comparing else arguments
        donor = self.reference if comparing and any(modules_in(self.reference)) else None
        expectation: Expectation | None = None
        implementations: list[Implementation] = []
        for key, function in functions.items():
            with self._charged_to(key):
                weighted = function if donor is None else with_weights_of(donor, function)
                placer = self._placer()
                fn, placed = placer((weighted, shared))
                self._protect(fn, placed, [function, arguments])
                if self.reference is not None and not expectation:
                    reference = self.reference if donor is not None else with_weights_of(weighted, self.reference)
                    expectation = self._expect("the reference", self._placer()(reference), placed)
                checks = [expectation] if expectation else []
                if self.verify and (self.config.compiler != "eager" or mode.backend.device_type != "cpu"):
                    checks.append(self._own_eager_run(fn, placed))
                baseline = expectation
                if not expectation and key != list(functions)[-1]:
                    baseline = self._expect(repr(key), fn, placed)
                weights = donor
                if donor is None and comparing and any(modules_in(function)):
                    weights = Placer(None, None, always_copy=True)(function)  # As they are before any step.

                fresh = self.setup and (lambda: self._placer()(self._arguments()))
                implementation = Implementation(key, fn, placed, fresh, self.config)
                self._stack.callback(implementation.close)
                first_call = implementation.first()
                for check in checks:
                    check.check(first_call, placer.placed)
                self._checked[key] = [check.label for check in checks]
                if self.timed:
                    implementation.warm()
                implementations.append(implementation)
                expectation, donor = baseline, weights
        return implementations

    def _expect(self, label: str, reference: Function, placed: Arguments) -> Expectation:
        mode = self.config.mode
        return Expectation(label, reference, placed, mode, mode.backend, self.rtol, self.atol)

    def _own_eager_run(self, fn: Function, placed: Arguments) -> Expectation:
        mode = self.config.mode
        if mode.backend.device_type != "cpu":
            try:  # On the host, a fault of the device cannot be on both sides.
                return Expectation("its eager run on cpu", fn, placed, mode, host(), self.rtol, self.atol)
            except (RuntimeError, TypeError, ValueError) as error:
                if self.config.compiler == "eager":
                    raise AccelError(
                        f"--accel-verify cannot run this call on cpu ({error}). Give it using(reference=...)."
                    ) from error
        return self._expect("its eager run", fn, placed)

    def _protect(self, fn: Function, placed: Arguments, originals: object) -> None:
        """Arrange to undo what the calls do to a module of the user's that was used as it is."""
        mode = self.config.mode
        theirs = {id(module) for _, module in modules_in(originals)}
        owned = {id(tensor) for module in self.owned for tensor in state_of(module)}
        for _, module in modules_in((fn, placed)):
            if id(module) in theirs:
                stepped = module.parameters() if mode.optimizer and mode.name == "fwd_bwd" else ()
                for tensor in (*module.buffers(), *stepped):
                    if id(tensor) not in owned:
                        self._stack.callback(Snapshot(tensor, mode.backend).restore)

    def _sample(self, implementations: list[Implementation]) -> dict[str, Timing]:
        sampling, coordination = self.config.sampling, self.config.coordination
        while remaining := [
            implementation for implementation in implementations if implementation.key not in self.errors
        ]:
            try:
                with self.config.mode.backend.meter.paused():
                    timings = (coordination.directed or sample)(remaining, sampling, coordination)
            except BaseException as error:
                culprit = next((implementation for implementation in remaining if implementation.error is error), None)
                if culprit is None:
                    raise
                with self._charged_to(culprit.key):
                    raise
            else:
                return {implementation.key: timing for implementation, timing in zip(remaining, timings, strict=True)}
        return {}

    def _result(self, implementation: Implementation, timing: Timing | None) -> Measured:
        if self.profile and timing:
            implementation.profile(self.profile(implementation.key))
        calls = timing.calls if timing else 1
        return Measured(
            implementation.measurement(timing), calls, implementation.facts(), self._checked[implementation.key]
        )

    @contextmanager
    def _charged_to(self, key: str) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # pytest's skip is not an Exception.
            if not key:
                raise
            if self.config.mode.backend.is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)
            self.errors[key] = error

    def _with_speedups(self, results: dict[str, Measured], first: str) -> dict[str, Measured]:
        if not (first and first in results and self.timed):
            return results
        baseline = results[first].measurement.samples
        for key, result in results.items():
            ratios = [theirs / ours for theirs, ours in zip(baseline, result.measurement.samples, strict=False)]
            interval = median_interval(ratios, self.config.sampling.confidence)
            measurement = dataclasses.replace(result.measurement, speedup=median(ratios), speedup_interval=interval)
            results[key] = dataclasses.replace(result, measurement=measurement)
        return results

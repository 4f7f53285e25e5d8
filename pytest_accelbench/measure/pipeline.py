"""Measure one function, or several side by side: place, check, warm up, sample."""

import dataclasses
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from .._compat.dynamo import compiled_anew, compiled_calls_unseen, eager_random_numbers, reset_dynamo, uses_dynamo
from .._util.stats import median_interval
from ..backends.base import Backend
from ..errors import AccelError
from ..results import Measurement
from .accuracy import Expectation, Reference, host
from .checks import Check
from .implementation import Implementation, MeasureConfig
from .inputs import Arguments, made_by
from .placing import Placer, modules_in, state_of
from .sampling import Facts, Timing, sample
from .warmup import Compiled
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
    #: The case's compiler, or the one that the test applied itself.
    compiler: str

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
    #: Modules that belong to this test alone, and keep their optimizer's steps and running statistics.
    owned: Collection[torch.nn.Module] = ()
    #: What went wrong, by key. The other keys are still measured.
    errors: dict[str, BaseException] = field(default_factory=dict)

    def run(self, functions: Mapping[str, Function], given: Arguments) -> dict[str, Measured]:
        precision = self.config.mode.precision
        if self.config.compiler != "eager":
            reset_dynamo()  # The test may have compiled the same function to get an expected value.
        with (
            compiled_anew(),  # Code that the test has compiled already would show neither its graphs nor its breaks.
            precision.matmul_flags(),
            precision.without_ambient_autocast(),
            ExitStack() as self._stack,
        ):
            self._given, self._random = given, False
            self._owned = {id(tensor) for module in self.owned for tensor in state_of(module)}
            self._started: list[Implementation] = []
            self._compiled = Compiled()
            self._ready(functions)
            timings = self._sample() if self.timed else {}
            if self.timed:
                self._each(self._after_samples)
            if any(implementation.checks for implementation in self._started):
                with ExitStack() as stack:
                    for implementation in self._started:  # One may be another's reference.
                        stack.enter_context(implementation.step.rewinder.rewound(self._owned))
                    self._each(Implementation.check_again)
            results = {each.key: self._result(each, timings.get(each.key)) for each in self._remaining()}
        return self._with_speedups(results, next(iter(functions)))

    def _remaining(self) -> list[Implementation]:
        return [implementation for implementation in self._started if implementation.key not in self.errors]

    def _each(self, action: Callable[[Implementation], None]) -> None:
        for implementation in self._remaining():
            with self._charged_to(implementation.key):
                action(implementation)

    def _after_samples(self, implementation: Implementation) -> None:
        if self.profile:
            implementation.profile(self.profile(implementation.key))
        implementation.check_steadiness()

    def _placer(self) -> Placer:
        mode = self.config.mode
        return Placer(mode.backend.device, mode.precision.cast_dtype, lazy=mode.backend.lazy)

    def _arguments(self) -> Arguments:
        return made_by(self.setup, self._given) if self.setup else self._given

    def _ready(self, functions: Mapping[str, Function]) -> None:
        mode, comparing = self.config.mode, "" not in functions
        self._sharing = self._placer()
        shared = self._sharing(self._arguments()) if comparing else self._arguments()
        donor = self.reference if comparing and any(modules_in(self.reference)) else None
        expectation: Expectation | None = None
        known: dict[object, Expectation] = {}
        checking = not self.config.coordination.known
        for key, function in functions.items():
            with self._charged_to(key):
                weighted = function if donor is None else with_weights_of(donor, function)
                placer = self._placer()
                fn, placed = placer((weighted, shared))
                baseline = expectation
                if checking and self.reference is not None and not expectation:
                    reference = self.reference if donor is not None else with_weights_of(weighted, self.reference)
                    baseline = expectation = self._expect("the reference", self._placer()(reference), placed)
                elif checking and not expectation and key != list(functions)[-1]:
                    baseline = self._expect(repr(key), fn, placed)
                weights = donor
                if donor is None and comparing and any(modules_in(function)):
                    weights = Placer(None, None, always_copy=True)(function)  # As they are before any step.

                fresh = self.setup and (lambda: self._placer()(self._arguments()))
                implementation = Implementation(key, fn, placed, fresh, self.config)
                check = partial(Check, step=implementation.step, placed=placer.placed)
                if baseline:
                    stored, is_own = self.reference is not None, baseline is not expectation
                    implementation.checks.append(check(baseline, known=known, may_be_stored=stored, is_own=is_own))
                if checking and self.verify and (self.config.compiler != "eager" or mode.backend.device_type != "cpu"):
                    implementation.checks.append(check(self._own_eager_run(fn, placed)))
                self._start(implementation, placer)
                expectation, donor = baseline, weights

    def _start(self, implementation: Implementation, placer: Placer) -> None:
        self._started.append(implementation)
        self._stack.callback(implementation.close, self._owned)
        earlier = self.config.coordination.known.get(implementation.key)
        is_random = any(check.expectation.is_random for check in implementation.checks)
        if (is_random or (earlier and "fallback_random" in earlier.settings)) and uses_dynamo():
            self._stack.enter_context(eager_random_numbers())
            self._random = True
        with placer.separated_views_unwritten(), self._sharing.separated_views_unwritten():
            implementation.first()
        if self.timed:
            implementation.warm(self._compiled)
            if self._random and "inductor" in implementation.compiler:
                implementation.settings["fallback_random"] = True

    def _expect(self, label: str, fn: Function, placed: Arguments, on: Backend | None = None) -> Expectation:
        mode, agree = self.config.mode, self.config.coordination.agree
        reference = Reference(label, fn, mode, on or mode.backend, agree, self.rtol, self.atol, self.setup is not None)
        return Expectation(reference, placed)

    def _own_eager_run(self, fn: Function, placed: Arguments) -> Expectation:
        if self.config.mode.backend.device_type != "cpu":
            try:  # On the host, a fault of the device cannot be on both sides.
                on_host = self._expect("its eager run on cpu", fn, placed, host())
                if not on_host.is_random:  # The host draws other numbers than the device.
                    return on_host
            except (RuntimeError, TypeError, ValueError) as error:
                if self.config.compiler == "eager":
                    raise AccelError(
                        f"--accel-verify cannot run this call on cpu ({error}). Give it using(reference=...)."
                    ) from error
        return self._expect("its eager run", fn, placed)

    def _sample(self) -> dict[str, Timing]:
        sampling, coordination = self.config.sampling, self.config.coordination
        while remaining := self._remaining():
            try:
                with self.config.mode.backend.meter.paused(), compiled_calls_unseen():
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
        return Measured(
            implementation.measurement(timing),
            timing.calls if timing else 1,
            implementation.facts(),
            [check.expectation.label for check in implementation.checks if not check.is_own],
            implementation.compiler,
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

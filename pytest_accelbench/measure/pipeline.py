"""Measure one function, or several side by side: place, check, warm up, sample."""

import dataclasses
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._compat.dynamo import compiled_anew, compiled_calls_unseen, eager_random_numbers, reset_dynamo, uses_dynamo
from ..backends.base import Backend
from ..errors import AccelError, Unsupported
from ..results import Measurement
from ..state.inputs import Arguments, made_by
from ..state.placing import Placer, modules_in, state_of
from ..state.weights import with_weights_of
from ..verify.checks import Check
from ..verify.reference import Expectation, Reference, host
from .compile.cold import empty_caches
from .compile.warmup import Compiled
from .implementation import Implementation, MeasureConfig
from .timing.latency import sample_singly
from .timing.ratios import ratio_of
from .timing.sampling import CallInfo, Timing, sample

__tracebackhide__ = True

Function = Callable[..., Any]
#: Times an implementation against something else, once it has been sampled, and adds what it finds.
Extra = Callable[[Measurement, Implementation], Measurement]


@dataclass(frozen=True)
class Measured:
    measurement: Measurement
    info: CallInfo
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
    #: False leaves out the reference, and lets the implementations of a comparison differ, in their weights too.
    check: bool = True
    extras: Sequence[Extra] = ()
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
        if not self.check:
            self.reference = None
        if not self.config.compiler.is_eager:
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
            measurements = {each.key: each.measurement(timings.get(each.key)) for each in self._remaining()}
            if self.timed:
                self._each(partial(self._add_extras, measurements))
            if any(implementation.checks for implementation in self._started):
                with ExitStack() as stack:
                    for implementation in self._started:  # One may be another's reference.
                        stack.enter_context(implementation.step.rewinder.rewound(self._owned))
                    self._each(Implementation.check_again)
            results = {each.key: self._result(each, measurements[each.key]) for each in self._remaining()}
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

    def _add_extras(self, measurements: dict[str, Measurement], implementation: Implementation) -> None:
        backend, key = self.config.mode.backend, implementation.key
        for extra in self.extras:
            try:
                with backend.meter.paused(), compiled_calls_unseen():
                    measurements[key] = extra(measurements[key], implementation)
            except Unsupported as error:
                measurements[key] = measurements[key].with_note(f"it lacks a speedup or a roofline. {error}")
            except Exception as error:
                if error is implementation.error or not backend.is_out_of_memory(error):
                    raise
                note = "it lacks a speedup or a roofline, since the work to time it against does not fit in memory"
                measurements[key] = measurements[key].with_note(note)
            implementation.step.forget()
            implementation.undo()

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
                elif checking and self.check and not expectation and key != list(functions)[-1]:
                    baseline = self._expect(repr(key), fn, placed)
                weights = donor
                if self.check and donor is None and comparing and any(modules_in(function)):
                    weights = Placer(None, None, always_copy=True)(function)  # As they are before any step.

                fresh = self.setup and (lambda: self._placer()(self._arguments()))
                implementation = Implementation(key, fn, placed, fresh, self.config)
                check = partial(Check, step=implementation.step, placed=placer.placed)
                if baseline:
                    stored, is_own = self.reference is not None, baseline is not expectation
                    implementation.checks.append(check(baseline, known=known, may_be_stored=stored, is_own=is_own))
                if (
                    checking
                    and self.verify
                    and (not self.config.compiler.is_eager or mode.backend.device_type != "cpu")
                ):
                    implementation.checks.append(check(self._own_eager_run(fn, placed)))
                self._start(implementation, placer)
                expectation, donor = baseline, weights

    def _start(self, implementation: Implementation, placer: Placer) -> None:
        self._started.append(implementation)
        if self.config.compiler.cold and self.timed:  # Anew for each, or one would find the kernels of another.
            self._stack.enter_context(empty_caches())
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
            if self._random and "inductor" in (self.config.compiler.backend, *implementation.compiler.split("+")):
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
                if self.config.compiler.is_eager:
                    raise AccelError(
                        f"--accel-verify cannot run this call on cpu ({error}). Give it using(reference=...)."
                    ) from error
        return self._expect("its eager run", fn, placed)

    def _sample(self) -> dict[str, Timing]:
        sampling, coordination = self.config.sampling, self.config.coordination
        with self.config.mode.backend.meter.paused(), compiled_calls_unseen():
            self._each(Implementation.make_timer)
        while remaining := self._remaining():
            try:
                with self.config.mode.backend.meter.paused(), compiled_calls_unseen():
                    if coordination.directed:
                        timings = coordination.directed(remaining, sampling, coordination)
                    if self.config.latency:  # The gate's slices are batches, so they cannot stand in for this.
                        timings = sample_singly(remaining, sampling, coordination)
                    elif not coordination.directed:
                        timings = sample(remaining, sampling, coordination)
            except BaseException as error:
                culprit = next((implementation for implementation in remaining if implementation.error is error), None)
                if culprit is None:
                    raise
                with self._charged_to(culprit.key):
                    raise
            else:
                return {implementation.key: timing for implementation, timing in zip(remaining, timings, strict=True)}
        return {}

    def _result(self, implementation: Implementation, measurement: Measurement) -> Measured:
        for note in (note for check in implementation.checks for note in check.notes):
            measurement = measurement.with_note(note)
        return Measured(
            measurement if self.check or implementation.checks else measurement.with_flag("unchecked"),
            implementation.info(),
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
            speedup, interval = ratio_of(baseline, result.measurement.samples, self.config.sampling.confidence)
            measurement = dataclasses.replace(result.measurement, speedup=speedup, speedup_interval=interval)
            results[key] = dataclasses.replace(result, measurement=measurement)
        return results

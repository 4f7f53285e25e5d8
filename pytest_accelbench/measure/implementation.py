"""One implementation on its way from a placed function to a measurement."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from .._compat.dynamo import force_eager
from .._util.signature import arguments, signature
from .._util.stats import median_interval, percentile, percentile_interval
from ..backends.work import Clocked, DeviceTimer, Timer, Work
from ..call.seeding import seeded
from ..call.step import Call, Mode, Step
from ..count.operators import OperatorCounter
from ..errors import AccelError
from ..metrics.recorder import Recorder, listing
from ..results import Measurement
from ..state.inputs import Arguments, Inputs
from ..state.reallocation import held_by, reallocator
from ..verify.checks import Check
from ..verify.effects import observe
from ..verify.reference import SEED
from .compile.compiler import Compiler
from .compile.warmup import Compiled, Warm, WarmUp
from .compile.wrapping import wrap
from .figures import FIGURES
from .lockstep import in_lockstep
from .profiles import operator_times, write_profile
from .steadiness import idle_call, late_change
from .timing.sampling import CallInfo, Coordination, SamplingConfig, Timing
from .timing.throttling import PATIENCE, ClockWatch

__tracebackhide__ = True


@dataclass(frozen=True)
class MeasureConfig:
    """How a case is measured."""

    mode: Mode
    compiler: Compiler
    timer: str
    sampling: SamplingConfig
    coordination: Coordination
    deterministic: bool = False
    flops: int | None = None
    bytes: int | None = None
    items: float | None = None
    unit: str | None = None
    #: Time every call singly.
    latency: bool = False


class Implementation:
    def __init__(
        self,
        key: str,
        fn: Callable[..., Any],
        placed: Arguments,
        fresh: Callable[[], Arguments] | None,
        config: MeasureConfig,
    ) -> None:
        self.key = key
        self.error: BaseException | None = None
        self.checks: list[Check] = []
        #: The compiler that the row shows.
        self.compiler = config.compiler.name
        self.config = config
        self._known = config.coordination.known.get(key)
        self._backend = backend = config.mode.backend
        self._signature, self._arguments = signature(placed), arguments(fn, *placed)
        self._recorder = Recorder(backend)
        self._moved = ExitStack()
        self._figures = Measurement()
        #: What is in force beyond the case's own settings.
        self.settings = config.mode.precision.ambient_settings() | config.compiler.settings()
        self._calls = 0
        self.host_time = 0.0
        self._prepares = False
        self._clock_watch: ClockWatch | None = None
        compiled, self._breaks_twice = wrap(fn, config.compiler, key)
        differentiate = config.mode.backward or config.mode.grad
        self.step = Step(
            fn, compiled, Inputs(fn, placed, fresh, differentiate=differentiate, apart=bool(key)), config.mode
        )

    def close(self, owned: Collection[int]) -> None:
        """Leave the user's objects as they were found, but for steps and statistics in the `owned` tensors."""
        self._moved.close()
        self.step.close()
        self.step.rewinder.restore(owned)

    def first(self) -> None:
        """Make the first call, and check it."""
        step, backend, calls = self.step, self._backend, []

        def call() -> Call:
            self._warm_up = WarmUp(self._recorder, self.config.compiler.name, self.config.coordination)
            self._warm_up.call(lambda: calls.append(step.call(optimize=True)))
            return calls[0]

        backend.wait((step.inputs.leaves, step.parameters))  # Placing is not part of the call.
        with step.rewinder.first_call():
            if self.checks:
                with seeded(SEED, backend):
                    _, effects = observe(step, call, trainable=not step.mode.steps)
            else:
                call()
        self._warm_up.check_compiled()
        self._prepares = bool(self.config.coordination.agree(float(not step.rewinder.idle)))
        self._figures = Measurement(output=calls[0].output, grads=calls[0].grads)
        for check in self.checks:
            check.first(effects)

    def warm(self, earlier: Compiled) -> None:
        """Get ready to be timed, and take every figure but the time."""
        work = self.work()
        warm = self._warm_up.finish(work, earlier)
        if self.compiler == "eager" and warm.compilers:
            self.compiler = "+".join("dynamo_eager" if name == "eager" else name for name in warm.compilers)
        if self._known and self._known.untimed:
            first = self._figures
            self._figures = dataclasses.replace(self._known.untimed, output=first.output, grads=first.grads)
        else:
            self._take_figures(warm, work)
        self.undo()
        self._before_timing = self._recorder.read()

    def _take_figures(self, warm: Warm, work: Work) -> None:
        backend = self._backend
        self.operators_seen = operators = self._traced()
        operators.check_device(self._figures.output)
        if backend.lazy and warm.counts.graphs == 0:
            raise AccelError(
                f"The call executed nothing on {backend.id}, so its time would be that of tracing. "
                "Return what it computes: a result that is dropped is never computed."
            )
        breaks = warm.counts.graph_breaks
        if self._breaks_twice and breaks and warm.dynamo_breaks > 1:
            breaks -= 1
        compiler, cached = self.config.compiler, self._warm_up.was_cached
        self._figures = dataclasses.replace(
            self._figures.with_flag("compile cached") if cached else self._figures,
            compile_time=None if cached and compiler.cold else warm.compile_time,
            counts=dataclasses.replace(warm.counts, ops=operators.ops, graph_breaks=breaks),
            # A CUDA graph replays into memory that was set aside when it was recorded.
            peak_memory=None if self._is_replayed else backend.peak_memory(work),
            flops=operators.flops if self.config.flops is None else self.config.flops,
            bytes=self.config.bytes,
        )
        self._flag_other_precision(operators.dtypes)
        alone = self.config.coordination.slowest is None
        if operators.ops == 0 and alone and not (backend.lazy or self.step.mode.backward or warm.compilers):
            self._flag("idle", idle_call(self.step, self._figures.output))

    @property
    def _is_replayed(self) -> bool:
        """Tell whether Inductor replays the call as a CUDA graph."""
        asked = self._backend.device_type == "cuda" and self.config.compiler.records_cuda_graphs
        return asked or self._warm_up.has_recorded

    def _traced(self) -> OperatorCounter:
        with self._backend.meter.unseen():
            operators = OperatorCounter(self.work(eager=True), self._backend)
            self.step.forget()
            self._backend.wait()
        return operators

    def _flag(self, flag: str, note: str | None) -> None:
        if note:
            self._figures = self._figures.with_flag(flag).with_note(note)

    def _flag_other_precision(self, dtypes: set[torch.dtype]) -> None:
        precision = self.step.mode.precision
        if precision.cast_dtype and dtypes and precision.cast_dtype not in dtypes:
            names = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))
            self._flag("not cast", f"it ran in {names}, not {precision.name}; tensors in a closure are not cast")

    def undo(self) -> None:
        """Undo the latest call now, since other implementations have the same arguments."""
        if not self.step.rewinder.idle:
            with self._backend.meter.unseen():
                self.step.rewinder.undo()
                self._backend.wait()

    def check_steadiness(self) -> None:
        """After the samples, look at late calls, and then put the inputs back where they were."""
        backend, trace = self._backend, self._traced
        if backend.lazy and self.compiler == "eager":  # Its graph is compiled already, so it can really run.
            trace = partial(OperatorCounter, self.work(), backend, wait=True)
        agree, by_design = self.config.coordination.agree, self.step.inputs.fresh is not None
        if not self._known:
            self._flag("varying", late_change(self.operators_seen, trace, self._calls, agree, by_design=by_design))
        self.step.forget()
        self.undo()
        self._moved.close()

    def check_again(self) -> None:
        for check in self.checks:
            check.again(compiled=self._warm_up.has_compiled)

    def work(self, *, eager: bool = False) -> Work:
        work, slowest = self.step.work(eager=eager), self.config.coordination.slowest
        if eager:  # A timer may record the call as it is made.
            work = dataclasses.replace(work, context=partial(_uncompiled, work.context))
        elif self._is_replayed:
            work = dataclasses.replace(work, unreplayable="Inductor replays it as a CUDA graph already")
        return work if slowest is None else in_lockstep(work, self._backend, slowest, any_prepares=self._prepares)

    def make_timer(self) -> None:
        """Find out whether the timer can time the call, before the gate is told that it is ready."""
        config, backend = self.config, self._backend
        self._timer  # noqa: B018
        self.undo()
        if isinstance(backend, Clocked):
            patience = 0.0 if config.latency else PATIENCE  # Slow calls are what a tail is made of.
            self._clock_watch = ClockWatch(backend.clock_reader(), config.coordination.agree, patience)

    @cached_property
    def _timer(self) -> Timer:
        return self._backend.timer(self.config.timer, self.work(), self.config.sampling.clock)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.error = error
            raise

    def time(self, calls: int) -> float:
        with self._blamed():
            mark = self._recorder.compile_mark()
            timer, watch = self._timer, self._clock_watch
            seconds = watch.sample(partial(timer, calls)) if watch else timer(calls)
            if self._recorder.compile_mark() != mark:
                causes = listing(self._recorder.read() - self._before_timing, "note")
                raise AccelError(
                    f"The call compiled during the timed samples, so they are not its steady time:{causes}"
                    "\nKeep shapes and Python values the same from call to call."
                )
            self._calls += calls
            if isinstance(timer, DeviceTimer):
                self.host_time = timer.host_time
            if self.key:
                self.undo()
            return seconds

    def keep_gaps(self) -> None:
        if isinstance(self._timer, DeviceTimer):
            self._timer.keeps_gaps = True

    @cached_property
    def _move(self) -> Callable[[], None]:
        inputs = self.step.inputs
        held = [*inputs.leaves, *held_by(self.step.fn, (inputs.args, inputs.kwargs))]
        # Undoing a call that points a tensor at other memory would take that tensor alone back to its first.
        # Inductor would record its graph anew for each place that the weights move to.
        stays = self._backend.lazy or self.step.rewinder.moves_tensors or self._is_replayed
        return self._moved.enter_context(reallocator([] if stays else held, self._figures.peak_memory or 0))

    def reallocate(self) -> None:
        self.undo()
        # A CUDA graph holds the old addresses. The events timer holds none, and keeps what it has learnt of the call.
        if not isinstance(vars(self).get("_timer"), DeviceTimer):
            vars(self).pop("_timer", None)
        self._move()

    def operators(self, calls: int) -> dict[str, float]:
        times = operator_times(self.work(), self._backend, calls)
        self.undo()
        return times

    def call_eagerly(self) -> None:
        if self._figures.counts.ops is not None:  # Otherwise it has been found not to run uncompiled.
            work = self.work(eager=True)
            with self._backend.meter.unseen(), work.context():
                self._backend.wait(work.prepare and work.prepare())
                self._backend.wait(work.run())
            self.undo()

    def info(self) -> CallInfo:
        config, mode = self.config, self.config.mode
        settings = {
            "device": self._backend.id,
            "mode": mode.name,
            "precision": mode.precision.name,
            "compile": config.compiler.name,
            "timer": config.timer,
            "grad": mode.grad,
            "deterministic": config.deterministic,
            "loss": mode.backward and mode.loss is not None,
            "optimizer": mode.steps,
            **self.settings,
        }
        figures = {figure.name: figure.value_in(self._figures) for figure in FIGURES if figure.gate}
        untimed = dataclasses.replace(self._figures, output=None, grads={})
        return CallInfo(self._signature, settings, {} if self._known else figures, self._arguments, untimed=untimed)

    def profile(self, stem: Path) -> None:
        write_profile(self.work(), self._backend, stem)
        self.undo()

    def measurement(self, timing: Timing | None) -> Measurement:
        config = self.config
        figures = dataclasses.replace(
            self._figures, items=config.items, unit=config.unit, threads=torch.get_num_threads()
        )
        if timing is None:
            return figures
        if config.latency:
            tail = percentile_interval(timing.samples, 99, config.sampling.confidence)
            figures = dataclasses.replace(figures, p99=percentile(timing.samples, 99), p99_interval=tail)
        if self._clock_watch:
            figures = self._clock_watch.added_to(figures)
        timer = vars(self).get("_timer")
        return dataclasses.replace(
            figures,
            median=median(timing.samples),
            interval=median_interval(timing.samples, self.config.sampling.confidence),
            samples=tuple(timing.samples),
            calls_per_sample=timing.calls,
            flags=(*timing.flags, *figures.flags, *(timer.flags() if isinstance(timer, DeviceTimer) else ())),
        )


@contextmanager
def _uncompiled(context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    with context(), force_eager():
        yield

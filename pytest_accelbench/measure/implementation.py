"""One implementation on its way from a placed function to a measurement."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import torch

from .._util.containers import signature
from .._util.stats import median_interval
from ..backends.work import Timer, Work
from ..errors import AccelError
from ..metrics.recorder import Recorder, listing
from ..results import Measurement
from .figures import FIGURES
from .inputs import Arguments, Inputs
from .operators import OperatorCounter
from .placing import tensors_in
from .profiles import operator_times, write_profile
from .reallocation import held_by, reallocator
from .sampling import Coordination, Facts, SamplingConfig, Timing
from .step import FirstCall, Mode, Step
from .warmup import WarmUp

__tracebackhide__ = True


@dataclass(frozen=True)
class MeasureConfig:
    """How a case is measured."""

    mode: Mode
    compiler: str
    timer: str
    sampling: SamplingConfig
    coordination: Coordination
    deterministic: bool = False
    flops: int | None = None
    bytes: int | None = None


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
        self._fn = fn
        self._config = config
        self._backend = backend = config.mode.backend
        self._signature = signature(placed)
        self._recorder = Recorder(backend)
        self._stack = ExitStack()
        self._figures = Measurement()
        compiled = fn
        if config.compiler != "eager":
            compiled = torch.compile(_apart(fn, key) if key else fn, backend=config.compiler)
        inputs = Inputs(placed, fresh, backend, differentiate=config.mode.backward or config.mode.grad)
        self._step = Step(fn, compiled, inputs, config.mode)
        self._stack.enter_context(self._step.gradients_restored())

    def close(self) -> None:
        self._stack.close()

    def first(self) -> FirstCall:
        self._backend.wait((self._step.inputs.leaves, self._step.parameters))  # Placing is not part of the call.
        self._warm_up = WarmUp(self._recorder, self._config.compiler, self._config.coordination)
        first_calls: list[FirstCall] = []
        self._warm_up.call(lambda: first_calls.append(self._step.first()))
        self._warm_up.check_compiled()
        self._figures = Measurement(output=first_calls[0].output, grads=first_calls[0].grads)
        return first_calls[0]

    def warm(self) -> None:
        """Get ready to be timed, and take every figure but the time."""
        backend, work = self._backend, self._work()
        warm = self._warm_up.finish(work)
        with backend.meter.unseen():
            operators = OperatorCounter(self._work(eager=True), backend)
            self._step.forget()
            backend.wait()
        operators.check_device(self._figures.output)
        if backend.lazy and warm.counts.graphs == 0:
            raise AccelError(
                f"The call executed nothing on {backend.id}, so its time would be that of tracing. "
                "Return what it computes: a result that is dropped is never computed."
            )
        self._figures = dataclasses.replace(
            self._figures,
            compile_time=warm.compile_time,
            counts=dataclasses.replace(warm.counts, ops=operators.ops),
            peak_memory=backend.peak_memory(work),
            flops=operators.flops if self._config.flops is None else self._config.flops,
            bytes=self._config.bytes,
        )
        self._before_timing = self._recorder.read()

    def _work(self, *, eager: bool = False) -> Work:
        work, slowest = self._step.work(eager=eager), self._config.coordination.slowest
        if slowest is None:
            return work
        backend, prepare = self._backend, work.prepare

        def run() -> object:
            results = work.run()
            for tensor in tensors_in(results).values():
                backend.sharding.settle(tensor)
            return results

        def prepare_together() -> None:
            backend.wait(prepare and prepare())
            slowest(0.0)

        return dataclasses.replace(work, run=run, prepare=prepare and prepare_together)

    @cached_property
    def _timer(self) -> Timer:
        return self._backend.timer(self._config.timer, self._work(), self._config.sampling.clock)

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
            seconds = self._timer(calls)
            if self._recorder.compile_mark() != mark:
                causes = listing(self._recorder.read() - self._before_timing, "note")
                raise AccelError(
                    f"The call compiled during the timed samples, so they are not its steady time:{causes}"
                    "\nKeep shapes and Python values the same from call to call."
                )
            return seconds

    @cached_property
    def _move(self) -> Callable[[], None]:
        inputs = self._step.inputs
        held = [*inputs.leaves, *held_by(self._fn, (inputs.args, inputs.kwargs))]
        return self._stack.enter_context(reallocator([] if self._backend.lazy else held))

    def reallocate(self) -> None:
        self._move()
        vars(self).pop("_timer", None)  # A CUDA graph holds the old addresses.

    def operators(self) -> dict[str, float]:
        return operator_times(self._work(), self._backend)

    def facts(self) -> Facts:
        config, mode = self._config, self._config.mode
        settings = {
            "device": self._backend.id,
            "mode": mode.name,
            "precision": mode.precision.name,
            "compile": config.compiler,
            "timer": config.timer,
            "grad": mode.grad,
            "deterministic": config.deterministic,
            "loss": mode.backward and mode.loss is not None,
            "optimizer": mode.name == "fwd_bwd" and mode.optimizer is not None,
        }
        figures = {figure.name: figure.value_in(self._figures) for figure in FIGURES if figure.gate}
        return Facts(self._signature, settings, figures)

    def profile(self, stem: Path) -> None:
        write_profile(self._work(), self._backend, stem)

    def measurement(self, timing: Timing | None) -> Measurement:
        if timing is None:
            return self._figures
        return dataclasses.replace(
            self._figures,
            median=median(timing.samples),
            interval=median_interval(timing.samples, self._config.sampling.confidence),
            samples=tuple(timing.samples),
            flags=timing.flags,
        )


def _apart(fn: Callable[..., Any], key: str) -> Callable[..., Any]:
    """Give `fn` a cache of its own. Dynamo's is per code object, which compared implementations may share."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=re.sub(r"\W", "_", f"call_{key}"))
    return call

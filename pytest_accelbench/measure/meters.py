"""Read every figure that needs no timer from a warm call. Each figure has one meter in `METERS`."""

from collections.abc import Callable
from dataclasses import dataclass

from ..backends.counters import Kind
from ..count.operators import OperatorCounter
from ..errors import AccelError
from .compile.warmup import Warm
from .figures import FIGURES
from .implementation import Implementation
from .steadiness import idle_call

__tracebackhide__ = True


@dataclass(frozen=True)
class SteadyCall:
    """What a meter can read. A meter that needs more makes a call of its own, with `implementation.work()`."""

    implementation: Implementation
    warm: Warm
    operators: OperatorCounter

    def device_count(self, kind: Kind, name: str | None = None) -> int | None:
        return self.implementation.recorder.total(self.warm.steady_call, kind, name)


def _compile_time(call: SteadyCall) -> float | None:
    if call.implementation.config.compiler.cold and call.warm.was_cached:  # By a remote cache, for instance.
        return None
    return call.warm.compile_time


def _peak_memory(call: SteadyCall) -> int | None:
    implementation = call.implementation
    if implementation.is_replayed:  # A CUDA graph replays into memory that was set aside when it was recorded.
        return None
    return implementation.config.mode.backend.peak_memory(implementation.work())


def _flops(call: SteadyCall) -> int | None:
    declared = call.implementation.config.flops
    return call.operators.flops if declared is None else declared


#: By the name of the figure's row in `FIGURES`. A meter returns `None` for a figure that cannot be known.
METERS: dict[str, Callable[[SteadyCall], float | None]] = {
    "peak_memory": _peak_memory,
    "compile_time": _compile_time,
    "flops": _flops,
    "bytes": lambda call: call.implementation.config.bytes,
    "graphs": lambda call: call.warm.graphs,
    "graph_breaks": lambda call: call.warm.graph_breaks,
    "fallbacks": lambda call: call.device_count("fallback"),
    "bytes_to_device": lambda call: call.device_count("to_device", "bytes"),
    "bytes_to_host": lambda call: call.device_count("to_host", "bytes"),
    "collectives": lambda call: call.device_count("collective"),
    "ops": lambda call: call.operators.ops,
}


def read_meters(implementation: Implementation, warm: Warm) -> None:
    """Add the figures to the implementation's measurement, and fail or flag a call that they show to be wrong."""
    config, backend = implementation.config, implementation.config.mode.backend
    implementation.steady_operators = operators = implementation.trace()
    operators.check_device(implementation.measurement.output)
    if backend.lazy and warm.graphs == 0:
        raise AccelError(
            f"The call executed nothing on {backend.id}, so its time would be that of tracing. "
            "Return what it computes: a result that is dropped is never computed."
        )
    call = SteadyCall(implementation, warm, operators)
    for figure in FIGURES:
        if meter := METERS.get(figure.name):
            implementation.measurement = figure.with_value(implementation.measurement, meter(call))

    if warm.was_cached:
        implementation.measurement = implementation.measurement.with_flag("compile cached")
    precision = config.mode.precision
    if precision.cast_dtype and operators.dtypes and precision.cast_dtype not in operators.dtypes:
        names = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in operators.dtypes))
        implementation.flag("not cast", f"it ran in {names}, not {precision.name}; tensors in a closure are not cast")
    is_plain_forward = not (backend.lazy or config.mode.backward or warm.compilers or config.coordination.slowest)
    if operators.ops == 0 and is_plain_forward:
        implementation.flag("idle", idle_call(implementation.step, implementation.measurement.output))

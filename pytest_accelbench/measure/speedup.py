"""Time a compiled call against its own eager run."""

import dataclasses

from .._compat.dynamo import force_eager
from ..results import Measurement
from .implementation import Implementation
from .timing.ratios import Yardstick, interleaved

__tracebackhide__ = True

_MOST_COMPILING_CALLS = 4


def with_eager_speedup(implementation: Implementation) -> Measurement:
    """Interleave the two on the same tensors. In a comparison, where `speedup` is taken, this is `eager_speedup`."""
    config, measurement = implementation.config, implementation.measurement
    backend = config.mode.backend
    if implementation.compiler == "eager":
        return measurement
    if not implementation.runs_uncompiled:
        return measurement.with_note("it has no speedup, since it cannot run uncompiled")
    timer = backend.timer(config.timer, implementation.work(eager=True), config.sampling.clock)

    def eagerly(calls: int) -> float:
        with force_eager():
            seconds = timer(calls)
        implementation.undo()
        return seconds

    # A lazy device compiles the eager run too. Calibration must not see those slow calls.
    for _ in range(_MOST_COMPILING_CALLS):
        compiles = backend.meter.compiles()
        eagerly(1)
        if not config.coordination.agree(float(backend.meter.compiles() != compiles)):
            break
    else:
        return measurement.with_note("it has no speedup, since its eager run never stops compiling")
    (value, interval), _ = interleaved(Yardstick(eagerly), implementation, config.sampling, config.coordination)
    if implementation.key:
        return dataclasses.replace(measurement, eager_speedup=value, eager_speedup_interval=interval)
    return dataclasses.replace(measurement, speedup=value, speedup_interval=interval)

"""A call's share of the limit that binds it: the device's matmul rate, or its bandwidth."""

import dataclasses

from ..count.traffic import least_bytes
from ..results import Measurement
from ..state.tensors import ORDINARY_FLOATS
from .implementation import Implementation
from .peaks import CACHES, copy_peak, matmul_peak, timer_for
from .timing.ratios import Yardstick, in_turn

__tracebackhide__ = True

# A share above this is not noise: the call did less work than was counted, or did it elsewhere.
_PLAUSIBLE = 1.15
# A processor reads each line that it is to write, so a call that only reads can move this much more than a copy.
_READING_ALONE = 1.5


def with_roofline(measurement: Measurement, implementation: Implementation) -> Measurement:
    config, operators = implementation.config, implementation.operators_seen
    backend, flops, size = config.mode.backend, measurement.flops, measurement.bytes
    if size is None and operators.ops is not None:
        with backend.meter.unseen():
            size = least_bytes(implementation.step, implementation.work(eager=True))
            implementation.undo()
    measurement = dataclasses.replace(measurement, bytes=size or None)
    dtype = operators.product_dtype or config.mode.precision.dtype
    if not size:
        return measurement.with_note("it has no roofline, since its bytes are not known; declare using(bytes=)")
    if flops is None and not operators.counted_all:
        return measurement.with_note("it has no roofline, since its FLOPs are not known; declare using(flops=)")
    if flops and dtype not in ORDINARY_FLOATS:
        return measurement.with_note(f"it has no roofline, since no peak is measured for products in {dtype}")

    memory, compute = copy_peak(config), matmul_peak(dtype, config) if flops else None
    measurement = dataclasses.replace(measurement, bound="memory", peak_gbps=memory.rate / 1e9)
    if compute:
        name = "tf32" if config.mode.precision.name == "tf32" else str(dtype).removeprefix("torch.")
        measurement = dataclasses.replace(measurement, peak_tflops=compute.rate / 1e12, peak_dtype=name)
    peak, amount = memory, size
    # The `events` timer flushes the cache before each call.
    cache = 0 if config.timer == "events" else backend.cache_size()
    if flops and compute and flops / compute.rate >= size / memory.rate:
        peak, amount, measurement = compute, flops, dataclasses.replace(measurement, bound="compute")
    elif cache and size <= cache:
        return measurement.with_flag("in cache")

    # The machine's speed moves, so the limit is timed again, in turn with the call.
    timer = timer_for(peak.make, config)

    def time_the_limit(calls: int) -> float:
        seconds = timer(calls)
        if cache is None or size < CACHES * cache:  # That has emptied the caches, in which the call's samples had data.
            implementation.time(1)
        return seconds

    ratio, seconds = in_turn(Yardstick(time_the_limit), implementation, config.sampling, config.coordination)
    share, low, high = (each * amount / peak.amount for each in (ratio.value, *ratio.interval))
    if peak is compute:
        measurement = dataclasses.replace(measurement, peak_tflops=peak.amount / seconds / 1e12)
    else:
        measurement = dataclasses.replace(measurement, peak_gbps=peak.amount / seconds / 1e9)
    if share > _PLAUSIBLE and peak is memory and size < (CACHES * cache if cache else peak.amount):
        return measurement.with_flag("in cache")  # In part, or in a cache whose size is not known.
    measurement = dataclasses.replace(measurement, share_of_peak=share, share_of_peak_interval=(low, high))
    is_over = low > 1 and share > (_READING_ALONE if peak is memory else _PLAUSIBLE)
    return measurement.with_flag("over peak") if is_over else measurement

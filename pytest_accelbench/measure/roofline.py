"""A call's share of the limit that binds it: the rate of a large matrix product, or the bandwidth of a large copy."""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import torch

from ..backends.base import Backend
from ..backends.work import Timer, Work
from ..count.traffic import least_bytes
from ..results import Measurement
from ..state.tensors import ORDINARY_FLOATS
from .config import MeasureConfig
from .implementation import Implementation
from .timing.ratios import Yardstick, interleaved

__tracebackhide__ = True

# A share above this is not noise: the call did less work than was counted, or did it elsewhere.
_PLAUSIBLE = 1.15
# A processor reads each cache line before writing it, so a call that only reads can move this much more than a copy.
_PLAUSIBLE_READING = 1.5
# The sizes of square matrix to try.
_SIDES = (128, 256, 512, 1024, 1536, 2048, 4096, 8192)
# The rate grows with the size. A product that takes this long is near the top, and a larger one would make a run slow.
_LONG_ENOUGH = 0.05
# The copy's source is this many times the device's cache, within these bounds.
_CACHES = 4
_LEAST_COPY, _MOST_COPY = 128 * 2**20, 2**30
_TRIES = 3

Kernel = Callable[[], object]


@dataclass(frozen=True)
class Peak:
    """The fastest kernel of its kind on a device."""

    #: Allocates the tensors, and returns the work on them. They are not kept from case to case.
    make: Callable[[], Kernel]
    #: The FLOPs or bytes of one call.
    amount: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.amount / self.seconds


_peaks: dict[Hashable, Peak] = {}


def with_roofline(implementation: Implementation) -> Measurement:
    """Add the share of the peak, or a note or flag that says why the call has none."""
    config, measurement = implementation.config, implementation.measurement
    operators = implementation.steady_operators or implementation.trace()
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

    memory, compute = _copy_peak(config), _matmul_peak(dtype, config) if flops else None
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

    # The machine's speed drifts, so the peak is timed again, interleaved with the call.
    timer = _timer_for(peak.make, config)

    def time_the_peak(calls: int) -> float:
        seconds = timer(calls)
        if cache is None or size < _CACHES * cache:  # The peak's kernel has evicted the call's data.
            implementation.time(1)
        return seconds

    ratio, seconds = interleaved(Yardstick(time_the_peak), implementation, config.sampling, config.coordination)
    share, low, high = (each * amount / peak.amount for each in (ratio.value, *ratio.interval))
    if peak is compute:
        measurement = dataclasses.replace(measurement, peak_tflops=peak.amount / seconds / 1e12)
    else:
        measurement = dataclasses.replace(measurement, peak_gbps=peak.amount / seconds / 1e9)
    if share > _PLAUSIBLE and peak is memory and size < (_CACHES * cache if cache else peak.amount):
        return measurement.with_flag("in cache")  # In part, or in a cache whose size is not known.
    if low > 1 and share > (_PLAUSIBLE_READING if peak is memory else _PLAUSIBLE):
        name = "bytes" if peak is memory else "flops"
        return measurement.with_flag("over peak").with_note(
            f"it has no roofline, since its {name} would put it at {share:.0%} of the peak; declare using({name}=) "
            "with the work that it really does"
        )
    return dataclasses.replace(measurement, share_of_peak=share, share_of_peak_interval=(low, high))


def _timer_for(make: Callable[[], Kernel], config: MeasureConfig) -> Timer:
    """Return the case's kind of timer for a kernel, after one call to touch its memory and compile it."""
    backend = config.mode.backend
    timer = backend.timer(config.timer, Work(make(), context=torch.no_grad), config.sampling.clock)
    timer(1)
    return timer


def _measured(make: Callable[[], Kernel], amount: int, config: MeasureConfig) -> Peak:
    timer = _timer_for(make, config)
    return Peak(make, amount, min(timer(1) for _ in range(_TRIES)))


def _cache_key(config: MeasureConfig) -> Hashable:
    return config.mode.backend.device, config.timer, config.sampling.clock, torch.get_num_threads()


def _matmul_peak(dtype: torch.dtype, config: MeasureConfig) -> Peak:
    precision = config.mode.precision
    key = _cache_key(config), dtype, precision.name == "tf32", repr(precision.ambient_settings())
    if key not in _peaks:

        def tried(side: int, transposed: bool) -> Peak:
            return _measured(partial(_matmul, config.mode.backend, dtype, side, transposed), 2 * side**3, config)

        with config.coordination.alone():
            for side in _SIDES:
                # Without native half precision, one layout can be many times slower than the other.
                best = min(tried(side, True), tried(side, False), key=lambda peak: peak.seconds)
                if best.seconds >= _LONG_ENOUGH:
                    break
        _peaks[key] = best
    return _peaks[key]


def _copy_peak(config: MeasureConfig) -> Peak:
    backend, key = config.mode.backend, _cache_key(config)
    if key not in _peaks:
        size = min(max(_CACHES * (backend.cache_size() or 0), _LEAST_COPY), _MOST_COPY)
        with config.coordination.alone():
            _peaks[key] = _measured(partial(_copy, backend, size), 2 * size, config)
    return _peaks[key]


def _matmul(backend: Backend, dtype: torch.dtype, side: int, transposed: bool) -> Kernel:
    # Zeros would draw less power, and so run at a higher clock.
    values = torch.randn(2, side, side, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    left, right = (each.to(dtype).to(backend.device) for each in values)
    if backend.lazy:
        return lambda: torch.mm(left, right.T if transposed else right)
    return partial(torch.mm, left, right.T if transposed else right, out=torch.empty_like(left))


def _copy(backend: Backend, size: int) -> Kernel:
    source = torch.ones(size // 4, dtype=torch.float32, device="cpu" if backend.lazy else backend.device)
    if backend.lazy:  # Its compiler would drop a plain copy, and fold a constant that was made on the device.
        return source.to(backend.device).neg
    return partial(torch.empty_like(source).copy_, source)

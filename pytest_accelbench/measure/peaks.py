"""What the device attains at its best: the rate of a large matrix product, and the bandwidth of a large copy."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import torch

from ..backends.base import Backend
from ..backends.work import Timer, Work
from .implementation import MeasureConfig

_SIDES = (128, 256, 512, 1024, 1536, 2048, 4096, 8192)
# The rate grows with the size. A product that takes this long is near the top, and a larger one would make a run slow.
_LONG_ENOUGH = 0.05
#: The copy's source is this many times the device's cache, within these bounds.
CACHES = 4
_LEAST_COPY, _MOST_COPY = 128 * 2**20, 2**30
_TRIES = 3

Kernel = Callable[[], object]


@dataclass(frozen=True)
class Peak:
    #: Allocates the tensors, and returns the work on them. They are not kept from case to case.
    make: Callable[[], Kernel]
    #: The FLOPs or bytes of one call.
    amount: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.amount / self.seconds


_known: dict[Hashable, Peak] = {}


def timer_for(make: Callable[[], Kernel], config: MeasureConfig) -> Timer:
    """Return the case's own kind of timer for a kernel, which has touched its memory and been compiled."""
    backend = config.mode.backend
    timer = backend.timer(config.timer, Work(make(), context=torch.no_grad), config.sampling.clock)
    timer(1)
    return timer


def _measured(make: Callable[[], Kernel], amount: int, config: MeasureConfig) -> Peak:
    timer = timer_for(make, config)
    return Peak(make, amount, min(timer(1) for _ in range(_TRIES)))


def _circumstances(config: MeasureConfig) -> Hashable:
    return config.mode.backend.device, config.timer, config.sampling.clock, torch.get_num_threads()


def matmul_peak(dtype: torch.dtype, config: MeasureConfig) -> Peak:
    precision = config.mode.precision
    key = _circumstances(config), dtype, precision.name == "tf32", repr(precision.ambient_settings())
    if key not in _known:

        def tried(side: int, transposed: bool) -> Peak:
            return _measured(partial(_matmul, config.mode.backend, dtype, side, transposed), 2 * side**3, config)

        with config.coordination.alone():
            for side in _SIDES:
                # Without native half precision, one layout can be many times slower than the other.
                best = min(tried(side, True), tried(side, False), key=lambda peak: peak.seconds)
                if best.seconds >= _LONG_ENOUGH:
                    break
        _known[key] = best
    return _known[key]


def copy_peak(config: MeasureConfig) -> Peak:
    backend, key = config.mode.backend, _circumstances(config)
    if key not in _known:
        size = min(max(CACHES * (backend.cache_size() or 0), _LEAST_COPY), _MOST_COPY)
        with config.coordination.alone():
            _known[key] = _measured(partial(_copy, backend, size), 2 * size, config)
    return _known[key]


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

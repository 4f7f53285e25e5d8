"""Follow the host's speed through a run. A row's interval cannot show drift between one row and the next."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

# How long one reading takes.
_READING = 2e-3
# Readings are skipped while they have taken more than this share of the run's time.
_SHARE = 0.01
# By the first test, a run has spent at least this long importing torch.
_START_UP = 1.0


def _fixed_work() -> Callable[[], object]:
    # Neither autocast nor the matmul flags touch float64. It uses every thread, as real kernels do. A much smaller
    # product would show only how long the threads take to synchronize, which on a busy host can grow a hundredfold.
    matrix = torch.ones(256, 256, dtype=torch.float64, device="cpu")
    return partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix))


class HostSpeed:
    """Times the same small matrix product after each case. Saved rows have the reading as `pace`."""

    def __init__(
        self, make: Callable[[], Callable[[], object]] = _fixed_work, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._make = make
        self._clock = clock
        self._started = clock() - _START_UP
        self.spent = 0.0

    def read(self) -> float | None:
        """Return the seconds that the work takes now, or `None` if readings have used up their share of the run."""
        clock = self._clock
        began = clock()
        if self.spent > _SHARE * (began - self._started):
            return None
        work = self._make()
        work()  # It wakes the threads.
        times, stop = [], clock() + _READING
        while (before := clock()) < stop:
            work()
            times.append(clock() - before)
        self.spent += clock() - began
        return median(times) if times else None

"""Watch the host's own speed through a run. A row's interval cannot show what moves between rows."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

_READING = 2e-3
#: The share of the run's time after which readings are left out.
_SHARE = 0.01
# By the first test, a run has spent at least this long importing torch.
_START_UP = 1.0


def _fixed_work() -> Callable[[], object]:
    # Neither autocast nor the matmul flags touch float64. It uses every thread, as real kernels do. A much smaller
    # product would show only how long the threads take to meet, which on a busy host can grow a hundredfold.
    matrix = torch.ones(256, 256, dtype=torch.float64, device="cpu")
    return partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix))


class Pace:
    def __init__(
        self, make: Callable[[], Callable[[], object]] = _fixed_work, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._make = make
        self._clock = clock
        self._started = clock() - _START_UP
        self.spent = 0.0

    def read(self) -> float | None:
        """Return the seconds that a fixed piece of work takes now, unless watching has had its share of the time."""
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

"""How long this process's threads have waited for a core. Only Linux says."""

import os
import time
from contextlib import suppress

_WALL_CLOCKS = (time.perf_counter, time.monotonic, time.time)


class Contention:
    """A span of time, from when this is made."""

    def __init__(self, clock: object) -> None:
        """Waiting shows in the benchmark's `clock` only if that is a wall clock."""
        self._before = _waits() if clock in _WALL_CLOCKS else None
        self._started = time.perf_counter()

    def share(self) -> float:
        """Return the part of the span for which the worst-off thread was ready to run and had no core."""
        if not self._before:
            return 0.0
        seconds = time.perf_counter() - self._started
        waits = (after - self._before.get(thread, 0) for thread, after in _waits().items())
        return max(waits, default=0) / 1e9 / seconds


def _waits() -> dict[str, int]:
    waits = {}
    with suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError, IndexError), open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:
                waits[thread] = int(file.read(128).split()[1])
    return waits

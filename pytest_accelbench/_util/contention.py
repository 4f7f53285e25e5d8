"""How long this process has waited for a core, which another process or virtual machine had. Only Linux says."""

import os
import time
from contextlib import suppress
from itertools import takewhile

_WALL_CLOCKS = (time.perf_counter, time.monotonic, time.time)
_CORES, _STEAL_COLUMN = "/proc/stat", 8


class Contention:
    """A span of time, from when this is made."""

    def __init__(self, clock: object) -> None:
        """Waiting shows in the benchmark's `clock` only if that is a wall clock."""
        self._before = _waits() if clock in _WALL_CLOCKS else None
        self._started, self._used = time.perf_counter(), time.process_time()

    def share(self) -> float:
        """Return the part of the span for which the worst-off thread or virtual core was ready and did not run.

        Threads that wait for each other's cores are the code's own doing, so it is at most the part that others got.
        """
        if not self._before:
            return 0.0
        seconds, used = time.perf_counter() - self._started, time.process_time() - self._used
        waited = max((after - self._before.get(who, 0) for who, after in _waits().items()), default=0)
        return max(0.0, min(waited, seconds - used / len(os.sched_getaffinity(0)))) / seconds


def _waits() -> dict[str, float]:
    """Return the seconds so far, for each of our threads and each core that they may use."""
    waits = {}
    with suppress(OSError, IndexError):
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError), open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:
                waits[thread] = int(file.read(128).split()[1]) / 1e9
        ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
        with open(_CORES) as table:
            for row in map(str.split, takewhile(lambda line: line.startswith("cpu"), table)):
                if row[0] in ours:
                    waits[row[0]] = int(row[_STEAL_COLUMN]) / os.sysconf("SC_CLK_TCK")
    return waits

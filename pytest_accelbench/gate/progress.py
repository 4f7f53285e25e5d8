"""The gate's progress: how many cases are settled, how many are suspects, and the time left."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from .._util.units import counted
from ..report import cells
from .case import State
from .evidence.benchmarks import Benchmark
from .trace import log

# The seconds between two updates: of a terminal's line, and in a log.
_LIVE, _LOGGED = 0.5, 10.0
_ERASE = "\r\x1b[K"


class Progress:
    def __init__(
        self, write: Callable[[str], object] = lambda text: None, *, verbose: bool = False, live: bool = False
    ) -> None:
        """With `live`, one line is written over and over. `verbose` adds a line for each pair of each case."""
        self._write = write
        self._verbose = verbose
        self._live = live
        self._erase = _ERASE if live else ""
        self._tests: Sequence[Benchmark] = ()
        self._shown = 0.0

    @contextmanager
    def showing(self, tests: Sequence[Benchmark]) -> Iterator[None]:
        self._tests, self._shown, started = tests, 0.0, time.monotonic()
        try:
            yield
            if tests:
                self.note(f"{self._settled()} in {time.monotonic() - started:.0f} s")
        finally:
            self._write(self._erase)

    def compared(self, benchmark: Benchmark, time_left: float) -> None:
        if self._verbose:
            for case in benchmark.cases.values():
                change = cells.change(case.times.change, case.times.interval)
                self._write(f"{self._erase}  {case.id} {case.verdict if case.is_settled else 'open'} {change}\n")
        if time.monotonic() - self._shown >= (_LIVE if self._live else _LOGGED):
            self._shown = time.monotonic()
            suspects = sum(case.action.state >= State.SUSPECT for each in self._tests for case in each.cases.values())
            line = f"accel-gate: {self._settled()}, {counted(suspects, 'suspect')}, {self._left(time_left)}"
            self._write(self._erase + line if self._live else f"{line}\n")

    def _settled(self) -> str:
        settled = sum(case.is_settled for each in self._tests for case in each.cases.values())
        return f"{settled} of {counted(sum(max(1, len(each.cases)) for each in self._tests), 'case')} settled"

    def _left(self, seconds: float) -> str:
        unseen = sum(each.result is None for each in self._tests)
        if seconds == math.inf or (unseen and seconds <= 0):
            return f"{counted(unseen, 'test')} yet to run"
        return f"at most {seconds:.0f} s left" if seconds > 0 else "out of time for the others"

    def note(self, text: str) -> None:
        log.debug("%s", text)
        self._write(f"{self._erase}accel-gate: {text}\n")

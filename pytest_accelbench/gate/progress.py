"""The gate's progress: a line for each pass and a dot for each test, or when verbose a line."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .._util.units import counted
from ..report import cells
from .evidence import Evidence


class Progress:
    def __init__(self, write: Callable[[str], object] = lambda text: None, *, verbose: bool = False) -> None:
        self._write = write
        self._verbose = verbose
        self._in_pass = False

    @contextmanager
    def of_pass(self, number: int, tests: int) -> Iterator[None]:
        started = time.monotonic()
        self._write(f"accel-gate: process pair {number}, {counted(tests, 'test')} open ")
        self._in_pass = True
        try:
            yield
            self._write(f" {time.monotonic() - started:.0f} s")
        finally:
            self._in_pass = False
            self._write("\n")

    def tick(self) -> None:
        self._write(".")

    def compared(self, evidence: Evidence) -> None:
        if not self._verbose:
            self.tick()
            return
        for entry in evidence.entries.values():
            found = entry.decision
            state = found.verdict if entry.settled else "open"
            self._write(f"\n  {entry.id} {state} {cells.change(found.change, found.interval)}")

    def note(self, text: str) -> None:
        self._write(f"\naccel-gate: {text}\n" if self._in_pass else f"accel-gate: {text}\n")

"""The gate's progress on the terminal: a line for each pass and a dot for each test, or with -v a line."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from ..workers.terminal import say
from .evidence import Evidence, change


class Progress:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reporter = config.pluginmanager.get_plugin("terminalreporter")
        self._verbose = config.get_verbosity() > 0

    def _write(self, text: str) -> None:
        if self._reporter:
            self._reporter.write(text, flush=True)

    @contextmanager
    def of_pass(self, number: int, tests: int) -> Iterator[None]:
        started = time.monotonic()
        self._write(f"accel-gate: process pair {number}, {tests} test{'s' * (tests > 1)} open ")
        try:
            yield
            self._write(f" {time.monotonic() - started:.0f} s")
        finally:
            self._write("\n")

    def tick(self) -> None:
        self._write(".")

    def compared(self, evidence: Evidence) -> None:
        if not self._verbose:
            self.tick()
        for entry in evidence.entries.values() if self._verbose else ():
            self._write(f"\n  {entry.id} {entry.verdict.name if entry.settled else 'open'} {change(entry.verdict)}")

    def note(self, text: str) -> None:
        self._write("\n")
        say(self._config, f"accel-gate: {text}")

"""What the cases of one comparison share, on however many devices: the time, the risk, and what is known of noise."""

import math
import threading
import time
from collections.abc import Callable, Sequence

from .evidence import Evidence, SideResult
from .progress import Progress
from .stats.model import Noise
from .stats.sequential import Peers

# With no --accel-gate-time: at least this long, or this many times the first pass.
_LEAST_TIME = 120.0
_FIRST_PASSES = 10
# The time is shared out as if each test needed this many looks.
_LOOKS = 6


class Interrupted(Exception):
    """Work on another device has been interrupted, or has failed."""


class Suite:
    def __init__(
        self, tests: Sequence[Evidence], limit: float | None, progress: Progress, once_all_have_run: Callable[[], None]
    ) -> None:
        self._tests = tests
        self._limit = limit
        self._progress = progress
        self._once_all_have_run = once_all_have_run
        self._started = time.monotonic()
        self._deadline = self._started + limit if limit else math.inf
        self._unseen = set(tests)
        self._peers = Peers(len(tests))
        self._lock = threading.Lock()
        self.interrupted = False
        #: The seconds that one look at one test can have.
        self.share = (limit or _LEAST_TIME) / _LOOKS / max(1, len(tests))

    def is_due(self, evidence: Evidence) -> bool:
        """A test that has not run is a suspect, so the first pass always completes, and counts are compared."""
        self.check_interrupt()
        return evidence.is_open and (time.monotonic() < self._deadline or evidence.is_suspect)

    def check_interrupt(self) -> None:
        if self.interrupted:
            raise Interrupted

    def note(self, text: str) -> None:
        with self._lock:
            self._progress.note(text)

    def add(
        self, evidence: Evidence, base: SideResult | None, head: SideResult, base_error: str | None, template: int
    ) -> None:
        self.check_interrupt()
        with self._lock:
            if remark := evidence.add(base, head, base_error, template, self._peers):
                self._progress.note(remark)
            if evidence in self._unseen:
                self._unseen.remove(evidence)
                if not self._unseen:
                    self._once_all_have_run()
                    spent = time.monotonic() - self._started
                    self._deadline = self._started + (self._limit or max(_LEAST_TIME, _FIRST_PASSES * spent))
            self._progress.compared(evidence, self._deadline - time.monotonic())

    def end_of_pass(self) -> None:
        with self._lock:
            cases = sum(max(1, len(each.entries)) for each in self._tests)
            entries = [entry for each in self._tests for entry in each.entries.values()]
            self._peers = Peers(cases, Noise.among([entry.medians for entry in entries]))

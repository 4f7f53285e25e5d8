"""Where pairs of processes come from: forks of a template on each side, or where that is unsafe, fresh ones."""

import itertools
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from ..workers.assignments import Assignment, WorkerKind
from ..workers.group import CannotFork, Launch
from ..workers.leases import Lease
from .checkout.provenance import FilesCopied, Provenance
from .controller import SideController, SideNeverStarted
from .protocol import BASE, HEAD, SideCollected
from .sampler import shuffled

# A case that needs new templates waits until the old ones' forks have run for this many times as long as a start takes.
_LIFETIME = 2
# A template's number is also its hash seed. The order of sets and the layout of dicts are luck too: the same for both
# sides, and new for the next.
_NUMBERS = itertools.count(random.SystemRandom().randrange(1, 2**31))


@dataclass
class Started:
    """Sides that were started together, and have collected."""

    sides: Sequence[SideController]
    number: int
    #: How many git-ignored files had been copied to the base by then.
    copied: int
    start_time: float = 0.0
    time_in_use: float = 0.0

    def close(self) -> None:
        for side in self.sides:
            side.dismiss()
        for side in self.sides:
            side.close()

    def kill(self) -> None:
        for side in self.sides:
            side.kill()


class Pairs:
    def __init__(
        self, launches: Mapping[str, Launch], provenance: Provenance, lease: Lease, note: Callable[[str], None]
    ) -> None:
        self._launches = launches
        self._provenance = provenance
        self._lease = lease
        self._note = note
        self._templates: dict[WorkerKind, Started] = {}
        self._unforkable: set[WorkerKind] = set()
        self._in_use: Sequence[SideController] = ()
        self._preload: dict[str, set[str]] = {BASE: set(), HEAD: set()}
        #: What each side found when it collected.
        self.collected: dict[str, SideCollected] = {}

    def template(self, kind: WorkerKind) -> int | None:
        """Return the number of the templates that the next pair would be forked from, if they are running."""
        started = self._templates.get(kind)
        return started.number if started else None

    def has_paid_off(self, kind: WorkerKind) -> bool:
        started = self._templates[kind]
        return started.time_in_use >= _LIFETIME * started.start_time

    def survey(self) -> dict[str, SideCollected]:
        """Have both sides collect and run nothing."""
        while True:
            with suppress(FilesCopied), self.fresh(None):
                return self.collected

    @contextmanager
    def fresh(self, assignment: Assignment | None, names: Sequence[str] = (BASE, HEAD)) -> Iterator[Started]:
        """Yield sides that run tests in the processes that collected. With no `assignment`, they only collect."""
        started = self._start(assignment, names)
        try:
            yield started
            started.close()
        finally:
            started.kill()

    @contextmanager
    def forked(self, assignment: Assignment) -> Iterator[Started]:
        """Yield a pair of forks. If either side cannot fork, both run their tests in the templates themselves."""
        kind = assignment.kind
        if kind not in self._templates:
            self._templates[kind] = self._start(assignment, (BASE, HEAD))
        started = self._templates[kind]
        self._in_use = started.sides
        if kind not in self._unforkable:
            with self._lease.shared(assignment.used):
                self._fork(started, kind)
        begun = time.monotonic()
        yield started
        if kind in self._unforkable:
            self.retire(kind)
        else:
            self._end_forks(started)
            started.time_in_use += time.monotonic() - begun

    def _fork(self, started: Started, kind: WorkerKind) -> None:
        begun = time.monotonic()
        for side in started.sides:
            side.ask_for_fork(self._preload[side.name])
        for side in started.sides:
            try:
                side.await_fork()
            except CannotFork as reason:
                if kind not in self._unforkable:
                    self._note(f"each pair is started afresh, which is slower. The {side.name} cannot fork: {reason}")
                self._unforkable.add(kind)
        if kind in self._unforkable:
            self._end_forks(started)
            self.start(started.sides)  # One may have hung.
        elif not started.time_in_use:
            started.start_time += time.monotonic() - begun

    def _end_forks(self, started: Started) -> None:
        for side in started.sides:
            side.end_fork()
            self._preload[side.name] |= side.imported

    def _start(self, assignment: Assignment | None, names: Sequence[str]) -> Started:
        begun, number, kind = time.monotonic(), next(_NUMBERS), assignment.kind if assignment else None
        sides = [SideController(name, self._launches[name], kind, self._provenance, number) for name in names]
        started, self._in_use = Started(sides, number, len(self._provenance.copied)), sides
        with ExitStack() as unless_started:
            unless_started.callback(started.kill)
            with self._lease.shared((assignment or Assignment()).used):
                self.start(sides)
            if len(sides) == 2:
                self._provenance.check()
            else:
                self._provenance.note_opens()
            unless_started.pop_all()
        started.start_time = time.monotonic() - begun
        return started

    def start(self, sides: Sequence[SideController]) -> None:
        """Start those that are not running, and wait until they have collected."""
        for side in shuffled(sides):
            side.start()
        for side in reversed(sides):  # The head first: what it loads can explain a base that does not start.
            try:
                side.await_start()
            except SideNeverStarted:
                self._provenance.check()
                raise
            self.collected[side.name] = side.collected

    def retire(self, kind: WorkerKind) -> None:
        if kind in self._templates:
            self._templates[kind].close()
            del self._templates[kind]

    def close(self) -> None:
        for kind in list(self._templates):
            self.retire(kind)

    def kill(self) -> None:
        while self._templates:
            self._templates.popitem()[1].kill()

    def interrupt(self) -> None:
        """From another thread, end whatever is being waited for."""
        for side in self._in_use:
            side.interrupt()

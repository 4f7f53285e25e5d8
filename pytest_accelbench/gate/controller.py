"""The parent's hold on one side of the gate."""

import dataclasses
from collections.abc import Mapping
from functools import partial

from ..errors import CannotCompare
from ..measure.sampling import Facts
from ..workers.assignments import Assignment, WorkerKind
from ..workers.group import Launch, WorkerGroup
from ..workers.leases import Lease
from ..workers.messages import Ended, Lost, M, Message, RunTest
from ..workers.reports import RemoteResult, failed, merge
from .messages import AtBenchmark, Continue, SideCollected, SideFinished, Strays

# Two sets of OpenMP threads on the same cores make a short set-up twenty times slower. Only long ones overlap.
_HEAD_START = 0.25


class SideExited(Exception):
    """The side stopped taking part in the test: it failed, crashed or hung."""


class SideController:
    def __init__(self, name: str, launch: Launch, kind: WorkerKind | None, lease: Lease, hash_seed: int) -> None:
        self.name = name
        self._launch = dataclasses.replace(launch, environment={"PYTHONHASHSEED": str(hash_seed), **launch.environment})
        self._kind = kind
        self._lease = lease
        self._timeout = launch.options.timeout
        self._workers: WorkerGroup | None = None
        self._starting = False
        self._assignment = Assignment()
        self.collected = SideCollected(frozenset(), {})
        #: The project's packages that it imported from outside every tree.
        self.installed: dict[str, str] = {}
        #: What the running test is waiting to have timed, by key.
        self.facts: Mapping[str, Facts] = {}
        self.result: RemoteResult | None = None

    def start(self) -> None:
        if self._workers is None:
            try:
                self._workers, self._starting = WorkerGroup(self._launch, self._kind), True
            except (OSError, EOFError, AssertionError) as error:
                raise CannotCompare(f"{self._launch.python} did not start as a Python ({error!r}).") from None

    def await_start(self) -> None:
        assert self._workers
        if self._starting:
            message = self._workers.receive(self._timeout)
            if isinstance(message, Ended):
                lost = [each for each in message.ranks if isinstance(each, Lost)]
                cause = max(lost, key=lambda each: each.gone)
                raise CannotCompare(f"The {self.name} side never got to its tests: it {cause.what}")
            self.collected, self._starting = message.expect(SideCollected), False
            self._check_imports(self.collected.strays)

    def has(self, nodeid: str) -> bool:
        return nodeid in self.collected.tests

    def begin(self, nodeid: str, next_nodeid: str | None, assignment: Assignment) -> None:
        """Start a test. `arrive` then waits for it to reach its benchmark, or its end."""
        assert self._workers
        self._assignment, self.facts, self.result = assignment, {}, None
        if self.has(nodeid):
            self._send(RunTest(nodeid, next_nodeid))
            if self._workers.speaks_within(_HEAD_START):
                self._listen()
        else:
            self.result = failed("The gate's process has no test of this id. Ids must not vary between runs.")

    def arrive(self) -> None:
        if self.result is None and not self.facts:
            self._listen()

    def ask(self, request: Message, answer: type[M]) -> M:
        """Let this side run, alone, until it has answered."""
        self._send(request)
        message = self._listen()
        if isinstance(message, Ended | AtBenchmark):
            raise SideExited
        return message.expect(answer)

    def finish(self, *, sample_the_rest: bool) -> RemoteResult:
        while self.result is None:
            self._send(Continue(sample_the_rest))
            self._listen()
        return self.result

    def _send(self, message: Message) -> None:
        assert self._workers
        self._workers.resume()
        self._workers.send(message)

    def _listen(self) -> Message:
        assert self._workers
        message = self._workers.receive(self._timeout, partial(self._lease.alone, self._assignment.timed))
        self._workers.pause()
        if isinstance(message, AtBenchmark):
            self.facts = message.facts
        elif isinstance(message, Ended):
            for rank in message.ranks:
                if isinstance(rank, SideFinished):
                    self._check_imports(rank.strays)
            self.result = merge(message.ranks, f"This is a crash, not a slowdown: the {self.name} side")
            if not self.result.reusable:
                self.kill()
        return message

    def _check_imports(self, strays: Strays) -> None:
        self.installed |= strays.installed
        if strays.foreign:
            raise CannotCompare(
                f"The {self.name} side imported {', '.join(strays.foreign)} from the other tree "
                f"({', '.join(strays.foreign.values())}). Remove what points there: an absolute path in a conftest, "
                "an ini file or the environment."
            )

    def dismiss(self) -> None:
        if self._workers:
            self._workers.dismiss()

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        self._workers = None

    def kill(self) -> None:
        if self._workers:
            self._workers.kill()
        self._workers = None

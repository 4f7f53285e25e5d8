"""What a parent and its children say to each other. The gate adds messages of its own.

Both ends run the same copy of this package, so the records cross as pickles. They hold built-in values only: a
child may be another Python, with none of our dependencies.
"""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ..options import Options
from ..results import Row
from .assignments import WorkerKind

M = TypeVar("M", bound="Message")


class Message:
    def encode(self) -> bytes:
        return pickle.dumps(self, protocol=5)

    def expect(self, kind: type[M]) -> M:
        if not isinstance(self, kind):
            raise UnexpectedMessage(self)
        return self


class UnexpectedMessage(Exception):
    """A fault of the plugin's own: a process said something that has no meaning at this point."""


def decode(data: bytes) -> Message:
    message = pickle.loads(data)
    if not isinstance(message, Message):
        raise UnexpectedMessage(message)
    return message


class Connection:
    """A child's end of execnet's channel, or a fork's end of its pipes."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel

    def send(self, message: Message) -> None:
        self._channel.send(message.encode())

    def receive(self) -> Message:
        return decode(self._channel.receive())


# From the parent.


@dataclass(frozen=True)
class Job(Message):
    """The first message: what the child is for."""

    args: Sequence[str]
    options: Options
    #: Which tests it will be sent. `None` is a child that only collects.
    kind: WorkerKind | None
    #: The device that an xdist worker has leased, by backend.
    indices: Mapping[str, int]
    basetemp: str
    #: The file through which ranks find each other.
    store: str
    #: The file that pytest-cov's data is to be combined into.
    coverage_file: str


@dataclass(frozen=True)
class RunTest(Message):
    nodeid: str
    next_nodeid: str | None


@dataclass(frozen=True)
class ForkWanted(Message):
    #: The parent's process id, and its descriptors of the pipes that the fork is to read and write.
    parent: int
    descriptors: tuple[int, int]
    #: Modules to import first, so that not every fork has to.
    preload: Sequence[str] = ()


class LeaseGranted(Message):
    pass


class Stop(Message):
    pass


# From a child.


@dataclass(frozen=True)
class Collected(Message):
    tests: frozenset[str]
    #: What could not be collected, by file.
    errors: Mapping[str, str]

    def errors_for(self, nodeid: str) -> list[str]:
        return [text for where, text in self.errors.items() if nodeid.startswith(where)]


class Forked(Message):
    pass


@dataclass(frozen=True)
class NotForked(Message):
    #: Why that would be unsafe.
    reason: str


@dataclass(frozen=True)
class LeaseWanted(Message):
    #: True before a timed span, and false after it.
    exclusive: bool


class RecordedWarning(NamedTuple):
    message: str
    category: str
    filename: str
    line: int


class Failure(NamedTuple):
    headline: str
    text: str


@dataclass(frozen=True)
class Finished(Message):
    """One process's run of one test."""

    #: pytest's own reports, as JSON.
    reports: str
    failure: Failure | None = None
    skipped: bool = False
    #: The captured output.
    sections: Sequence[tuple[str, str]] = ()
    warnings: Sequence[RecordedWarning] = ()
    #: It raised nothing but assertions and skips. After any other error, a collective may be half done.
    orderly: bool = True
    out_of_memory: bool = False
    #: Another process has its device, which takes one at a time.
    device_taken: bool = False
    #: The device refuses further work.
    poisoned: bool = False
    #: What plain `benchmark` calls measured. The rows of our own cases are on the reports.
    rows: Sequence[Row] = field(default=(), repr=False)


# In place of a message that never came.


@dataclass(frozen=True)
class Lost:
    """A process that did not finish the test."""

    #: The rest of a sentence that starts with the process, such as "died from SIGSEGV".
    what: str
    #: It has ended, as opposed to being silent or waiting.
    gone: bool = False
    #: SIGKILL ended it, as the system does when the host has no memory left.
    killed: bool = False


@dataclass(frozen=True)
class Ended(Message):
    """The test is over on every rank, one way or another."""

    ranks: Sequence[Finished | Lost]

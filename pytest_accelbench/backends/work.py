"""One call as a backend sees it, and the ways to observe it that work on any device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch

from .._util import patching

#: Makes that many calls and returns the seconds that one took.
Timer = Callable[[int], float]


class DeviceTimer:
    """A timer that reads the device's clock. It leaves out the host's time to launch the work, and reports it apart."""

    #: The seconds that the host took for a call of the latest sample.
    host_time = 0.0
    #: Set this to include the device's idle time between launches.
    keeps_gaps = False

    def __call__(self, calls: int) -> float:
        raise NotImplementedError

    def flags(self) -> tuple[str, ...]:
        raise NotImplementedError


class Clock(NamedTuple):
    """A device's clock at one moment."""

    mhz: int
    #: The causes of throttling, if there are any.
    throttled_by: tuple[str, ...] = ()


@runtime_checkable
class Clocked(Protocol):
    """A backend that may be able to read its open device's clock."""

    def clock_reader(self) -> Callable[[], Clock | None]: ...


@dataclass(frozen=True)
class Work:
    """One call as a timer sees it."""

    run: Callable[[], object]
    #: Untimed, before every call.
    prepare: Callable[[], object] | None = None
    #: Gives the thread-local state, such as `no_grad`, that both need.
    context: Callable[[], AbstractContextManager[Any]] = torch.enable_grad
    #: Why the calls cannot be recorded once and replayed, if that is known.
    unreplayable: str | None = None
    #: Waits for every rank that makes the call, and returns the largest of their values.
    agree: Callable[[float], float] = float

    def on_any_rank(self, condition: bool) -> bool:
        return bool(self.agree(float(condition)))


def wall_timer(work: Work, wait: Callable[..., None], clock: Callable[[], float], *, lazy: bool) -> Timer:
    """Return the timer that is the host's clock around a real wait."""
    run, prepare = work.run, work.prepare

    def batched(calls: int) -> float:
        with work.context():
            wait()
            start = clock()
            for _ in repeat(None, calls):
                run()
            wait()
            return (clock() - start) / calls

    def singly(calls: int) -> float:
        total = 0.0
        with work.context():
            for _ in repeat(None, calls):
                wait(prepare and prepare())
                start = clock()
                wait(run())
                total += clock() - start
        return total / calls

    # A lazy device would merge a batch into one graph, or drop the calls whose results are unused.
    return singly if prepare or lazy else batched


@contextmanager
def profiling(**options: Any) -> Iterator[Any]:
    """Run torch's profiler without the lines that Kineto prints on every start and stop."""
    with (
        patching.environment({"KINETO_LOG_LEVEL": "6"}),
        torch.autograd.profiler.profile(use_kineto=True, **options) as profile,
    ):
        yield profile

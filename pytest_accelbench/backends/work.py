"""One call as a backend sees it, and the ways to observe it that work on any device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch

from .._util import patching

#: Makes that many calls and returns the seconds that one took.
Timer = Callable[[int], float]


class DeviceTimer:
    """A timer that leaves out the host's time to launch the work, and so has that to report too."""

    #: The seconds that the host took for a call of the latest sample.
    host_time = 0.0

    def __call__(self, calls: int) -> float:
        raise NotImplementedError

    def flags(self) -> tuple[str, ...]:
        raise NotImplementedError


@dataclass(frozen=True)
class Work:
    """One call as a timer sees it."""

    run: Callable[[], object]
    #: Untimed, before every call.
    prepare: Callable[[], object] | None = None
    #: Gives the thread-local state, such as `no_grad`, that both need.
    context: Callable[[], AbstractContextManager[Any]] = torch.enable_grad
    #: False where the calls cannot be recorded once and replayed.
    replayable: bool = True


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

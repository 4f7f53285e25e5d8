"""The host's own cores."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import accumulate
from pathlib import Path

import torch

from .base import Backend
from .work import Work, profiling

_CALL = "accelbench call"


@cache
def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


class CpuBackend(Backend):
    on_host = True
    falls_back = False
    # Without native bf16, a layer is 6 to 44 times slower in it than in fp32.
    auto_precision = ("fp32", "fp32")
    default_ranks = 2

    def count(self) -> int:
        return 1

    @contextmanager
    def opened(self, index: int | None) -> Iterator[None]:
        self.device = torch.device("cpu")
        yield

    def wait(self, results: object = None) -> None:
        pass

    def device_name(self) -> str:
        return processor_name()

    def peak_memory(self, work: Work) -> int | None:
        # The profiler reports a free only if it saw the allocation, so it has to see the preparation too.
        with work.context(), profiling(profile_memory=True) as profile:
            if work.prepare:
                work.prepare()
            with torch.autograd.profiler.record_function(_CALL):
                work.run()
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        start = next(event.start_ns() for event in events if event.name() == _CALL)
        changes = (event.nbytes() for event in events if event.name() == "[memory]" and event.start_ns() >= start)
        return max(accumulate(changes, initial=0))

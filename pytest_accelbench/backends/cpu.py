"""The host's own cores."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from . import host_memory
from .base import Backend
from .work import Work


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
        return host_memory.peak_memory(work)

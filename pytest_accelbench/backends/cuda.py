"""CUDA, with its event and CUDA graph timers."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from .._compat.torch import fp32_precisions_restored
from ..errors import AccelError
from .base import Backend
from .work import Timer, Work

DEVICE_FILES = Path("/dev")
# Larger than any L2 cache, and slow enough to write that the host gets ahead of the GPU.
_FLUSH_BYTES = 256 * 2**20


class CudaBackend(Backend):
    falls_back = False
    timers = ("events", "cudagraph", "wall")

    def count(self) -> int:
        return torch.cuda.device_count()  # Unlike is_available(), it does not initialise the driver.

    def missing(self) -> str | None:
        if self.count() or not self.is_expected():
            return super().missing()
        if not torch.backends.cuda.is_built():
            return f"there is an NVIDIA GPU, but torch {torch.__version__} is built without CUDA; install a CUDA build"
        return (
            f"there is an NVIDIA GPU, but torch {torch.__version__} cannot see it; check CUDA_VISIBLE_DEVICES, and "
            f"that nvidia-smi shows a driver for CUDA {torch.version.cuda}"
        )

    def is_expected(self) -> bool:
        return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(DEVICE_FILES.glob("nvidia[0-9]*"))

    def resource(self, index: int) -> str:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("HIP_VISIBLE_DEVICES")
        return f"cuda-{visible.split(',')[index].strip() if visible else index}"

    def versions(self) -> dict[str, str]:
        return {**super().versions(), "cuda": str(torch.version.cuda or torch.version.hip)}

    @contextmanager
    def float32_matmuls(self, *, tf32: bool) -> Iterator[None]:
        cudnn: Any = torch.backends.cudnn  # Convolutions have a switch of their own, which is on by default.
        older = True
        with suppress(RuntimeError):
            older = cudnn.allow_tf32
        with fp32_precisions_restored("cudnn.conv", "cudnn.rnn"), super().float32_matmuls(tf32=tf32):
            cudnn.allow_tf32 = tf32
            try:
                yield
            finally:
                cudnn.allow_tf32 = older

    def timer(self, name: str, work: Work, clock: Callable[[], float]) -> Timer:
        if name == "events":
            return _event_timer(work, torch.empty(_FLUSH_BYTES, dtype=torch.int8, device=self.device))
        if name == "cudagraph":
            return _graph_timer(work)
        return super().timer(name, work, clock)


def _mean_span(before: Callable[[], object], run: Callable[[], object], spans: int) -> float:
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(spans)]
    for start, end in events:
        before()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return float(sum(start.elapsed_time(end) for start, end in events)) / 1e3 / spans


def _event_timer(work: Work, flush: torch.Tensor) -> Timer:
    def before() -> None:
        if work.prepare:
            work.prepare()
        flush.zero_()

    def timer(calls: int) -> float:
        with work.context():
            return _mean_span(before, work.run, calls)

    return timer


def _graph_timer(work: Work) -> Timer:
    if not work.replayable:
        raise AccelError(
            "A CUDA graph cannot replay setup=, or the restoring of state that lives on the host. "
            "Use --accel-timer=events."
        )
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with work.context(), torch.cuda.stream(stream):  # Libraries make their workspaces per stream.
        for _ in range(3):
            if work.prepare:
                work.prepare()
            work.run()
    torch.cuda.synchronize()

    def capture(function: Callable[[], object], calls: int, pool: Any = None) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        try:
            with work.context(), torch.cuda.graph(graph, pool=pool, stream=stream):
                for _ in range(calls):
                    function()
        except RuntimeError as error:
            raise AccelError(f"The call cannot be captured ({error}). Use --accel-timer=events.") from error
        return graph

    if work.prepare:
        prepare = capture(work.prepare, 1)
        run = capture(work.run, 1, prepare.pool())
        return lambda calls: _mean_span(prepare.replay, run.replay, calls)
    batch = cache(lambda calls: capture(work.run, calls))
    return lambda calls: _mean_span(lambda: None, batch(calls).replay, 1) / calls

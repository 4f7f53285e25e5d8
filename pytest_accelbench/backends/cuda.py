"""CUDA, with its event and CUDA graph timers."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import torch

from .._compat.torch import fp32_precisions_restored, occupy_cuda_stream
from ..errors import AccelError
from .base import Backend
from .work import DeviceTimer, Timer, Work

DEVICE_FILES = Path("/dev")
_FLUSH_BYTES = 256 * 2**20  # Larger than any L2 cache.
# CUDA queues about a thousand launches, which the host makes in less than this many seconds.
_LONGEST_HOLD = 0.05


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

    def cache_size(self) -> int | None:
        return getattr(torch.cuda.get_device_properties(self.device), "L2_cache_size", None)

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
            return _EventTimer(work, torch.empty(_FLUSH_BYTES, dtype=torch.int8, device=self.device))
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


class _EventTimer(DeviceTimer):
    """Events around each call. The stream is held until the call is queued, or they would time the host's launches.

    The hold is a kernel of fixed length, so a call that waits for the GPU cannot deadlock on it.
    """

    def __init__(self, work: Work, flush: torch.Tensor, clock: Callable[[], float] = time.perf_counter) -> None:
        self._work = work
        self._flush = flush
        self._clock = clock
        self._hold = _LONGEST_HOLD
        #: Of each call that was held: the host's time over the GPU's.
        self._ratios: list[float] = []
        self._blocks = False

    def __call__(self, calls: int) -> float:
        with self._work.context():
            device_times, host_times = zip(*(self._call() for _ in range(calls)), strict=True)
        self.host_time = sum(host_times) / calls
        return float(sum(device_times)) / calls

    def flags(self) -> tuple[str, ...]:
        if self._blocks:
            return ("blocking",)
        return ("host-bound",) if self._ratios and median(self._ratios) > 1 else ()

    def _call(self) -> tuple[float, float]:
        if not self._blocks:
            first_host_time = None
            for hold in (self._hold, _LONGEST_HOLD):
                device_time, host_time, was_held = self._span(hold)
                first_host_time = first_host_time or host_time
                if was_held:
                    self._hold = min(_LONGEST_HOLD, 2 * host_time + 1e-4)
                    self._ratios.append(host_time / device_time)
                    return device_time, first_host_time
            self._blocks = not self._ratios
        device_time, host_time, _ = self._span(0.0)
        return device_time, host_time

    def _span(self, hold: float) -> tuple[float, float, bool]:
        """Return the GPU's time and the host's, and whether the call was queued before the GPU began it."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if self._work.prepare:
            self._work.prepare()
        self._flush.zero_()
        occupy_cuda_stream(hold)
        start.record()
        began = self._clock()
        self._work.run()
        host_time = self._clock() - began
        end.record()
        was_held = not start.query()
        torch.cuda.synchronize()
        return start.elapsed_time(end) / 1e3, host_time, was_held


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
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with work.context(), torch.cuda.graph(graph, pool=pool, stream=stream):
                for _ in range(calls):
                    function()
        except RuntimeError as error:
            torch.cuda.set_stream(before)  # A failed capture leaves its own stream current.
            cause = str(error.__context__ or error).partition("\n")[0]
            raise AccelError(f"The call cannot be captured ({cause}). Use --accel-timer=events.") from error
        return graph

    if work.prepare:
        prepare = capture(work.prepare, 1)
        run = capture(work.run, 1, prepare.pool())
        return lambda calls: _mean_span(prepare.replay, run.replay, calls)
    batch = cache(lambda calls: capture(work.run, calls))
    return lambda calls: _mean_span(lambda: None, batch(calls).replay, 1) / calls

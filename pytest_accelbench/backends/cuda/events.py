"""The `events` timer."""

import math
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch

from ..._compat.torch import occupy_cuda_stream
from ..work import DeviceTimer, Work
from .streams import escapes

# CUDA queues about a thousand launches, which the host makes in less than this many seconds.
_LONGEST_HOLD = 0.05


class _Span(NamedTuple):
    device_time: float
    #: What the host took to launch the call, where `device_time` leaves that out.
    host_time: float = 0.0
    #: The call was queued whole before the GPU began it.
    was_held: bool = False


class EventTimer(DeviceTimer):
    """Events around each call. The stream is held until the call is queued, or they would time the host's launches.

    The hold is a kernel of fixed length, so a call that waits for the GPU cannot deadlock on it. Ranks decide together
    whether to make a call again, or its collectives would find no partner.
    """

    def __init__(self, work: Work, device: torch.device, flush: Callable[[], object]) -> None:
        self._work = work
        self._device = device
        self._flush = flush
        self._hold = _LONGEST_HOLD
        #: Of each call that was held: the host's time over the GPU's.
        self._ratios: list[float] = []
        self._unheld = 0
        self._escapes: bool | None = None

    def __call__(self, calls: int) -> float:
        with self._work.context(), torch.cuda.device(self._device):
            if self._escapes is None:
                first = self._on_current_stream()
                self._escapes = escapes(self._work, first.device_time if first.was_held else math.inf, self._flush)
            sample = partial(self._from_idle, torch.cuda.synchronize) if self._escapes else self._on_current_stream
            spans = [sample() for _ in range(calls)]
        self.host_time = sum(span.host_time for span in spans) / calls
        return sum(span.device_time for span in spans) / calls

    def flags(self) -> tuple[str, ...]:
        if self._escapes:
            return ("side stream",)
        if self._blocks:
            return ("blocking",)
        return ("host-bound",) if self._ratios and median(self._ratios) > 1 else ()

    @property
    def _blocks(self) -> bool:
        return self.keeps_gaps or self._unheld > len(self._ratios)

    def _on_current_stream(self) -> _Span:
        if not self._blocks:
            first_host_time = None
            for hold in (self._hold, _LONGEST_HOLD):
                span = self._span(hold)
                first_host_time = first_host_time or span.host_time
                if not self._work.on_any_rank(not span.was_held):
                    # A rank whose hold ended sooner would time its wait for the others.
                    self._hold = self._work.agree(min(_LONGEST_HOLD, 2 * span.host_time + 1e-4))
                    self._ratios.append(span.host_time / span.device_time if span.device_time else math.inf)
                    return span._replace(host_time=first_host_time)
            self._unheld += 1
        return self._from_idle(wait=int)

    def _span(self, hold: float) -> _Span:
        start, end = self._prepare()
        occupy_cuda_stream(hold)
        start.record()
        began = perf_counter()
        self._work.run()
        host_time = perf_counter() - began
        end.record()
        was_held = not start.query()
        torch.cuda.synchronize()
        return _Span(start.elapsed_time(end) / 1e3, host_time, was_held)

    def _from_idle(self, wait: Callable[[], object]) -> _Span:
        """Time a call with its gaps. Were the untimed work still running, the host would get ahead behind it."""
        start, end = self._prepare()
        torch.cuda.synchronize()
        start.record()
        self._work.run()
        wait()
        end.record()
        torch.cuda.synchronize()
        return _Span(start.elapsed_time(end) / 1e3)

    def _prepare(self) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        if self._work.prepare:
            self._work.prepare()
        self._flush()
        return torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

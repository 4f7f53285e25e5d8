"""A call's peak memory on the CPU.

torch's profiler reports each tensor that the calling thread allocates, so the peak is exact and always the same. The
memory of NumPy, of Python and of other threads cannot be counted exactly, so a call that has some has no figure.
"""

import os
import sys
import threading
import tracemalloc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from .._compat.profiler import all_threads_options
from .._compat.python import tracing_memory
from .._util import patching
from .._util.units import format_bytes
from ..errors import Unsupported
from .profiler import CALL, profile_of
from .work import Work

# Every call makes some Python objects. They may be left out up to this size, or up to this share of its tensors' peak.
_NEGLIGIBLE_BYTES, _NEGLIGIBLE_SHARE = 256 * 2**10, 0.05


def peak_memory(work: Work) -> int:
    """Return how far one call raises the memory in use, or raise `Unsupported` with why that is not known."""
    outside_torch, threads = 0, set[int]()

    def run() -> None:
        nonlocal outside_torch
        with _other_threads_noted(threads), tracing_memory():
            tracemalloc.reset_peak()
            before, _ = tracemalloc.get_traced_memory()
            work.run()
            outside_torch = tracemalloc.get_traced_memory()[1] - before

    try:
        # The profiler reports a free only if it saw the allocation, so it has to see the preparation too.
        with _stderr_dropped():
            profile = profile_of(replace(work, run=run), _no_wait, with_preparation=True, profile_memory=True)
    except Unsupported:
        work.on_any_rank(True)  # The other ranks ask this below.
        raise
    if work.on_any_rank(False):
        raise Unsupported("another rank runs torch's profiler itself")
    if work.on_any_rank(bool(threads)) and _other_threads_use_torch(work):
        raise Unsupported("it computes on another Python thread, whose memory torch does not report")
    peak = _tensors_peak(profile)
    if outside_torch > max(_NEGLIGIBLE_BYTES, _NEGLIGIBLE_SHARE * peak):
        raise Unsupported(f"it takes about {format_bytes(outside_torch)} outside torch, in NumPy or Python objects")
    return peak


def _no_wait(results: object) -> None:
    pass


def _tensors_peak(profile: Any) -> int:
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == CALL)
    changes = (event.nbytes() for event in events if event.name() == "[memory]" and event.start_ns() >= start)
    return max(accumulate(changes, initial=0))


def _other_threads_use_torch(work: Work) -> bool:
    """Make another call, to tell a thread that works for it from one that only happens to run, such as a logger's."""
    threads: set[int] = set()
    options = all_threads_options()
    with _other_threads_noted(threads):
        profile = profile_of(work, _no_wait, **options or {})
    if options is None:
        return bool(threads)
    return any(event.device_resource_id() in threads for event in profile.kineto_results.events())


@contextmanager
def _other_threads_noted(ran: set[int]) -> Iterator[None]:
    """Add to `ran` the native id of each other Python thread that may have run during the block."""
    others = {each.native_id for each in threading.enumerate() if each.native_id} - {threading.get_native_id()}
    before = {thread: _time_on_cores(thread) for thread in others}
    original = threading.Thread.start

    def start(thread: threading.Thread) -> None:
        original(thread)
        ran.add(thread.native_id or 0)

    with patching.attribute(threading.Thread, "start", start):
        yield
    ran.update(thread for thread, time in before.items() if time is None or time != _time_on_cores(thread))


def _time_on_cores(thread: int) -> bytes | None:
    """Return a value that changes whenever a thread runs. Only Linux has one."""
    with suppress(OSError):
        return Path(f"/proc/self/task/{thread}/schedstat").read_bytes()
    return None


@contextmanager
def _stderr_dropped() -> Iterator[None]:
    """torch's C++ log has no switch, and complains of each block that is freed and was allocated before the profile."""
    sys.stderr.flush()
    before = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(before, 2)
        os.close(before)

"""Untimed passes under torch's profiler."""

from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import torch

from ..backends.base import Backend
from ..backends.work import Work, profiling

_OUTSIDE = "(outside operators)"


def _profiled(work: Work, backend: Backend, **options: Any) -> Any:
    device = None if backend.on_host or backend.lazy else backend.device_type
    with work.context():
        backend.wait(work.prepare and work.prepare())
        with (
            profiling(use_device=device, **options) as profile,
            torch.autograd.profiler.record_function(_OUTSIDE),
        ):
            backend.wait(work.run())
    return profile


def operator_times(work: Work, backend: Backend, calls: int) -> dict[str, float]:
    """Return each operator's own seconds in one call: on the device where it has any, else on the host."""
    times = defaultdict(list)
    for _ in range(calls):
        for each in _profiled(work, backend).key_averages():
            times[each.key].append((each.self_device_time_total or each.self_cpu_time_total) / 1e6)
    return {name: median(seconds) for name, seconds in times.items()}


def write_profile(work: Work, backend: Backend, stem: Path) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    profile = _profiled(work, backend, record_shapes=True)
    profile.export_chrome_trace(f"{stem}.trace.json")
    column = "self_cpu_time_total" if profile.use_device is None else "self_device_time_total"
    Path(f"{stem}.ops.txt").write_text(profile.key_averages().table(sort_by=column, row_limit=-1))
    backend.dump(work, stem)

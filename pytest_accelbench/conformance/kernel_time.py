"""A call's time on a GPU as the profiler sees it: its kernels alone, each after a flush of the L2 cache."""

from collections import defaultdict
from collections.abc import Callable
from statistics import median

import torch

from ..backends.cuda import FLUSH_BYTES
from ..backends.work import profiling
from .outcomes import lacking
from .ratios import Reading

__tracebackhide__ = True

_CALLS = 10


def _kernels(call: Callable[[], object]) -> dict[str, list[float]]:
    """Return the seconds of every launch in some calls, by the kernel's name."""
    torch.cuda.synchronize()
    with profiling(use_device="cuda", use_cpu=False) as profile:
        for _ in range(_CALLS):
            call()
        torch.cuda.synchronize()
    found = defaultdict(list)
    for event in profile.kineto_results.events():
        if event.device_type().name == "CUDA":
            found[event.name()].append(event.duration_ns() / 1e9)
    return found


def kernel_time(call: Callable[[], object], device: torch.device) -> Reading:
    if torch.profiler.ProfilerActivity.CUDA not in torch.profiler.supported_activities():
        lacking("this build of torch cannot profile a GPU")
    flush = torch.empty(FLUSH_BYTES, dtype=torch.int8, device=device)
    # The flush is a kernel in some versions of torch and a memset in others, so its name is looked up.
    if not (flushes := set(_kernels(flush.zero_))):
        lacking("the profiler sees no kernels; it may lack CUPTI, or the permission to use it")

    def reading() -> float:
        launches = _kernels(lambda: (flush.zero_(), call()))
        # The profiler now and then loses a launch, which must not make a call look shorter.
        return sum(median(each) * round(len(each) / _CALLS) for name, each in launches.items() if name not in flushes)

    return reading

"""The private names of torch's profiler. tests/test_private_names.py watches them."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.autograd.profiler_legacy

from .._util import patching

# Each of torch's profilers starts with one of these.
_STARTS = (
    (torch.autograd.profiler, "_prepare_profiler"),
    (torch.autograd.profiler, "_run_on_profiler_start"),
    (torch.autograd.profiler_legacy, "_enable_profiler_legacy"),
)


def is_profiling() -> bool:
    # The second is for a profiler that another thread has started, or that follows every thread.
    if torch._C._autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled:
        return True
    # In a schedule's warm-up, only the profiler's object shows that Kineto is taken. A second trace would crash it.
    if not torch.autograd.profiler.KinetoStepTracker._step_dict:  # No such object exists, so the search is spared.
        return False
    kind = torch.autograd.profiler.profile
    return any(type(each) is kind and each.entered and each.kineto_results is None for each in gc.get_referrers(kind))


@contextmanager
def before_a_profiler_starts(action: Callable[[], None]) -> Iterator[None]:
    def start(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    with ExitStack() as stack:
        for module, name in _STARTS:
            stack.enter_context(patching.attribute(module, name, partial(start, getattr(module, name))))
        yield


def all_threads_options() -> dict[str, Any] | None:
    """Return the options that have the profiler list every thread's operators, if torch has them. It sees no memory."""
    config: Any = torch._C._profiler._ExperimentalConfig
    try:
        return {"experimental_config": config(profile_all_threads=True)}
    except TypeError:  # As in torch 2.6.
        return None


def allocations(profile: Any, span: str) -> list[tuple[bool, int, int]]:
    """Return each allocation and free in order: whether `span` had begun, its address, and its signed size."""
    events = list(profile.kineto_results.experimental_event_tree())
    for event in events:
        events += event.children
    start = next(event.start_time_ns for event in events if event.name == span)
    found = (event for event in events if event.tag == torch._C._profiler._EventType.Allocation)
    return [
        (event.start_time_ns >= start, event.extra_fields.ptr, event.extra_fields.alloc_size)
        for event in sorted(found, key=lambda event: event.start_time_ns)
    ]

"""Find out whether a call computes on other Python threads. A dispatch mode and the CPU's allocator miss their work."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._compat.profiler import all_threads_options
from .._compat.python import threads_started_by_python
from .._util import patching
from ..backends.profiler import profile_of
from ..backends.work import Work
from ..errors import Unsupported


@contextmanager
def other_threads_noted() -> Iterator[set[int | None]]:
    """Yield a set that ends up with the native id of each other Python thread that may have run during the block."""
    others = {each.native_id for each in threads_started_by_python()} - {threading.get_native_id()}
    before = {thread: _time_on_cores(thread) for thread in others}
    ran, original = set(), threading.Thread.start

    def start(thread: threading.Thread) -> None:
        original(thread)
        ran.add(thread.native_id)

    with patching.attribute(threading.Thread, "start", start):
        yield ran
    ran.update(thread for thread, time in before.items() if time is None or time != _time_on_cores(thread))


def computes_on_other_threads(work: Work, wait: Callable[[object], None]) -> bool:
    """Make a call, to tell a thread that runs operators from one that only happens to run, such as a logger's."""
    options, profile = all_threads_options(), None
    with other_threads_noted() as threads, suppress(Unsupported):
        profile = profile_of(work, wait, **options or {})
    if options is None or profile is None:  # Then any thread that ran may have.
        return bool(threads)
    return any(event.device_resource_id() in threads for event in profile.kineto_results.events())


def _time_on_cores(thread: int | None) -> bytes | None:
    """Return a value that changes whenever a thread runs. Only Linux has one."""
    with suppress(OSError):
        return Path(f"/proc/self/task/{thread}/schedstat").read_bytes()
    return None

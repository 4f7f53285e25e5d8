"""What Python 3.10 lacks, and the private names of its standard library that the plugin uses."""

import atexit
import ctypes
import sys
import threading
import tracemalloc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_RAW_DOMAIN = 0  # PYMEM_DOMAIN_RAW, the allocator that needs no GIL.


def add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:  # pytest shows these through the exceptiongroup backport.
        vars(error).setdefault("__notes__", []).append(note)


def forget_exit_handlers() -> None:
    atexit._clear()
    finalize: Any = weakref.finalize
    finalize._registered_with_atexit = False  # It has one handler for all, and registers that once.
    for each in list(finalize._registry):
        each.atexit = False


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def threads_started_by_python() -> list[threading.Thread]:
    """Leave out the native threads that have only called into Python, such as autograd's."""
    return [each for each in threading.enumerate() if not isinstance(each, threading._DummyThread)]


@contextmanager
def tracing_memory() -> Iterator[None]:
    """Have tracemalloc on, without its hook on the raw allocator. Python's objects and NumPy's arrays are still traced.

    Before Python 3.12.9, stopping it crashes a native thread, such as gloo's, that waits for the GIL inside that hook.
    """
    if tracemalloc.is_tracing():
        yield
        return
    raw = (ctypes.c_void_p * 5)()  # A PyMemAllocatorEx.
    ctypes.pythonapi.PyMem_GetAllocator(_RAW_DOMAIN, raw)
    tracemalloc.start()
    ctypes.pythonapi.PyMem_SetAllocator(_RAW_DOMAIN, raw)
    try:
        yield
    finally:
        tracemalloc.stop()

"""What Python 3.10 lacks, and the private names of its standard library that the plugin uses."""

import atexit
import sys
import weakref
from typing import Any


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

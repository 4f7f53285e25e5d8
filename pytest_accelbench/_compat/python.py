"""What Python 3.10 lacks."""

import sys


def add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:  # pytest shows these through the exceptiongroup backport.
        vars(error).setdefault("__notes__", []).append(note)

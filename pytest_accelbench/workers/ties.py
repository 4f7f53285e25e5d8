"""Notice when a project's own code ties something to the process that imports it. A fork would not have its own."""

import atexit
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from .._util import patching

_TIES = (
    (atexit, "register", "registers an exit handler"),
    (os, "register_at_fork", "registers a handler for forks"),
    (tempfile, "mkdtemp", "makes a temporary folder"),
)
_STANDARD_LIBRARY, _OURS = Path(os.__file__).parent, Path(__file__).parents[1]


@contextmanager
def ties_noted(note: Callable[[str], None]) -> Iterator[None]:
    def watched(function: Callable[..., Any], what: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if file := _projects_file(sys._getframe(1)):
                note(f"{file.name} {what} as it loads")
            return function(*args, **kwargs)

        return call

    with ExitStack() as stack:
        for owner, name, what in _TIES:
            stack.enter_context(patching.attribute(owner, name, watched(getattr(owner, name), what)))
        yield


def _projects_file(frame: FrameType | None) -> Path | None:
    """Return the file on whose behalf the call is made, unless that is a library's. Most libraries allow for forks."""
    while frame:
        file = Path(frame.f_code.co_filename)
        if {"site-packages", "dist-packages"} & set(file.parts) or file.is_relative_to(_OURS):
            return None
        if file.is_absolute() and not file.is_relative_to(_STANDARD_LIBRARY):
            return file
        if frame.f_code.co_name == "<module>":
            return None
        frame = frame.f_back
    return None

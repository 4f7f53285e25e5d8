"""The trace that `--accel-debug` writes: the gate's messages, changes of state and slices."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ..errors import CannotCompare

log = logging.getLogger("pytest_accelbench.gate")
# pytest's --log-level=DEBUG is meant for the project's own logs.
log.propagate = False
log.setLevel(logging.WARNING)


@contextmanager
def tracing(path: str | None) -> Iterator[None]:
    """Add the trace to the end of a file, if one is given."""
    if path is None:
        yield
        return
    try:
        handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise CannotCompare(f"--accel-debug: {path} cannot be written ({error.strerror}). Choose another.") from None
    handler.setFormatter(logging.Formatter("%(asctime)s %(threadName)s %(message)s"))
    with closing(handler):
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
        try:
            yield
        finally:
            log.setLevel(logging.WARNING)
            log.removeHandler(handler)

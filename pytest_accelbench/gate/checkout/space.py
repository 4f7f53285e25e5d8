"""Temporary space for the gate's trees and caches."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..._util.scratch import scratch_directory
from ...errors import CannotCompare

#: A disk with fewer bytes or files than this to spare is full.
_LEAST_BYTES, _LEAST_FILES = 2**20, 16


class NoSpace(CannotCompare):
    def __init__(self) -> None:
        super().__init__(
            f"The temporary folder {tempfile.gettempdir()} is full, and the gate keeps its copy of the base there. "
            "Free some space, or set TMPDIR to a folder on another disk."
        )


def require_space() -> None:
    disk = os.statvfs(tempfile.gettempdir())
    # A file system that has no fixed size, or no fixed number of files, reports a total of 0.
    if (disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_BYTES) or (
        disk.f_files and disk.f_favail < _LEAST_FILES
    ):
        raise NoSpace


@contextmanager
def temporary_space() -> Iterator[Path]:
    """Yield a scratch directory. If anything fails while its disk is full, raise `NoSpace` as the cause."""
    with ExitStack() as stack:
        try:
            yield stack.enter_context(scratch_directory())
        except NoSpace:
            raise
        except (CannotCompare, OSError) as error:
            require_space()  # Before the directory is removed, which frees space.
            if isinstance(error, OSError) and error.errno == errno.EDQUOT:
                raise NoSpace from error
            raise


@contextmanager
def place_for_tree(like: Path) -> Iterator[Path]:
    """Yield a path for a copy of a tree: of the same name and, where `TMPDIR` allows, as deep and as long.

    Resolving a path takes time for each of its parts, and a benchmark may do that on every call.
    """
    with temporary_space() as scratch:
        padding = ["_"] * (len(like.parent.parts) - len(scratch.parts))
        if padding:
            shortfall = len(str(like.parent)) - len(str(scratch.joinpath(*padding)))
            padding[-1] += "_" * min(shortfall, 200)
        yield scratch.joinpath(*padding, like.name or "tree")

"""Refuse where one side reads a file of the other's: one in the other's tree, or one written during the run."""

import filecmp
import os
import stat
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ..._util.scratch import is_scratch
from ...errors import CannotCompare
from ..protocol import BASE, HEAD, Loaded
from ..worker.redirect import Roots
from .caches import is_safe_to_share
from .changes import Changes

#: The kernel dates these files by when they are looked at.
_KERNEL_FILES = ("/proc/", "/sys/")


@dataclass
class _Accesses:
    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    found: set[str] = field(default_factory=set)

    def __contains__(self, file: str) -> bool:
        return file in self.read or file in self.written or file in self.found


class SharedFiles:
    """The files that each side has accessed, by their real paths.

    Who wrote a file cannot always be seen: native code may have, or the pytest process that started the gate, which
    imports the working tree's code. So any file that both sides use, and that was modified during the run, counts.
    """

    def __init__(self, changes: Changes, roots: Mapping[str, Roots], started: float) -> None:
        self._changes = changes
        self._roots = roots
        self._started = started
        self._sides = {BASE: _Accesses(), HEAD: _Accesses()}
        #: What has been accessed since `check_found` last ran.
        self._recent: set[str] = set()

    def add(self, side: str, loaded: Loaded) -> None:
        """Take in a side's report, or raise `CannotCompare`."""
        accesses = self._sides[side]
        for file in sorted(loaded.read - accesses.read):
            self._refuse_if_from_another_tree(side, file)
        read = loaded.read.union(map(self._roots[side].real, loaded.outside))
        accesses.read |= read
        accesses.written |= loaded.written
        accesses.found |= loaded.found
        accessed = read | loaded.written | loaded.found
        self._recent |= accessed
        for reader, each in self._sides.items():
            self._refuse_if_shared(reader, accessed & each.read)

    def check_found(self) -> None:
        """Call this once both sides have run a test, and so have opened the logs that they write.

        A side that makes sure that a file exists, and is never seen to write or rename it, may read it in native code.
        """
        recent, self._recent = self._recent, set()
        for reader, each in self._sides.items():
            self._refuse_if_shared(reader, (recent & each.found) - each.written - each.read)

    def read_by_both(self) -> set[str]:
        return self._sides[BASE].read & self._sides[HEAD].read

    def _refuse_if_from_another_tree(self, side: str, file: str) -> None:
        roots = self._roots[side]
        if (tree := roots.tree_of(file)) in (None, roots.own) or not os.path.isfile(file):
            return
        name = os.path.relpath(file, tree)
        own = os.path.join(roots.own, name)
        if not filecmp.cmp(file, own) if os.path.isfile(own) else name in self._changes.files:
            raise CannotCompare(
                f"The {side} side read {file} from the other tree, and its own tree's {name} is not the same. Remove "
                "what points there: an absolute path in the code or in a configuration file, or a link."
            )

    def _refuse_if_shared(self, reader: str, files: Collection[str]) -> None:
        other = self._sides[HEAD if reader == BASE else BASE]
        for file in sorted(files):
            if (
                file in other
                and self._was_written(file)
                and not (is_scratch(file) or is_safe_to_share(file, os.environ))
            ):
                raise CannotCompare(
                    f"Both sides use {file}, which was written during this run, and the {reader} side read it. It may "
                    "hold what the other side's code made. If it is a cache, delete it, and keep it where each side "
                    "has its own: in the tree, in the temporary folder or in ~/.cache. If it is an input that does "
                    "not depend on the code, such as a download, make it before the gate starts."
                )

    def _was_written(self, file: str) -> bool:
        """Tell whether a file has been given contents during the run. An empty one is a lock or a marker."""
        try:
            status = os.stat(file)
        except OSError:  # It has been deleted since.
            base, head = self._sides.values()
            return (file in base.written and file in head.read) or (file in head.written and file in base.read)
        has_contents = stat.S_ISREG(status.st_mode) and status.st_size > 0 and not file.startswith(_KERNEL_FILES)
        return has_contents and self._started <= status.st_mtime <= time.time()

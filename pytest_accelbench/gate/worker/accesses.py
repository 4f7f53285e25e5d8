"""Log the files that a process opens or looks for.

This file stands alone and imports next to nothing, because every Python that a side starts loads a copy of it.

It wraps `open` and `os.stat`. An audit hook would see more, but cannot be removed, and slows `id()` several times over.
"""

from __future__ import annotations

import builtins
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

#: The kinds of entry in the log. `FOUND` and `MISSED` are the two answers to whether a path exists.
READ, WRITTEN, FOUND, MISSED = "read", "written", "found", "missed"

_open = open


class Log:
    """A file that a side and all its children append to. Entries are written at once, as a child may be killed."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._written: set[tuple[str, str, str]] = set()
        #: While calls are timed, the wrappers below only pass their arguments on.
        self.is_paused = False

    def note(self, kind: str, path: str, module: str = "") -> None:
        """Write an entry, unless this process already has."""
        try:
            entry = kind, path if os.path.isabs(path) else os.path.join(os.getcwd(), path), module
            if entry not in self._written:
                self._written.add(entry)
                with _open(self._path, "ab", buffering=0) as log:
                    log.write(os.fsencode("\0".join((*entry, ""))))
        except OSError:  # The process has outlived the gate, or is sandboxed.
            pass

    def take(self) -> list[tuple[str, str, str]]:
        """Return the entries of all the processes, and empty the file."""
        with _open(self._path, "r+b") as log:
            fields = os.fsdecode(log.read()).split("\0")
            log.truncate(0)
        return list(zip(fields[::3], fields[1::3], fields[2::3], strict=False))


class _Wrapper:
    """Stands in for a built-in function. Like one, it does not bind as a method, and is pickled by name."""

    def __init__(self, function: Callable[..., Any], module: str, log: Log) -> None:
        self.__wrapped__, self._log = function, log
        self.__module__, self.__name__, self.__qualname__ = module, function.__name__, function.__name__

    def __reduce__(self) -> str:
        return self.__name__

    def _call(self, kinds: list[str], path: Any, *args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        try:
            result = self.__wrapped__(path, *args, **options)
        except FileNotFoundError:
            self._note([MISSED], path)
            raise
        self._note(kinds, path)
        return result

    def _note(self, kinds: list[str], path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            for kind in kinds:
                self._log.note(kind, os.fsdecode(path))


class _Open(_Wrapper):
    def __call__(self, file: Any, mode: Any = "r", *args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        if self._log.is_paused or not isinstance(mode, str):
            return self.__wrapped__(file, mode, *args, **options)
        reads, writes = "r" in mode or ("a" in mode and "+" in mode), "r" not in mode or "+" in mode
        return self._call([READ] * reads + [WRITTEN] * writes, file, mode, *args, **options)


class _Stat(_Wrapper):
    def __call__(self, path: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        if self._log.is_paused or options.get("dir_fd") is not None:
            return self.__wrapped__(path, **options)
        return self._call([FOUND], path, **options)


def watch_files(log: Log) -> None:
    """Wrap `open`, and `os.stat`, which is behind every test of whether a path exists."""
    stat = os.stat
    builtins.open = io.open = _Open(open, "builtins", log)
    os.stat = _Stat(stat, "os", log)
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if stat in functions:
            functions.add(os.stat)
    if sys.version_info < (3, 11) and (pathlib := sys.modules.get("pathlib")):
        # This pathlib took its own references to both functions when it was imported.
        pathlib.Path.open = lambda path, mode="r", *args, **options: open(path, mode, *args, **options)  # noqa: SIM115
        pathlib.Path.stat = lambda path, **options: os.stat(path, **options)

"""In a side: have the Pythons that it starts import its tree too, and find out what they all loaded or missed."""

import functools
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from ..._util import patching
from ..protocol import Loaded
from . import redirect
from .redirect import Roots

_PYTHON = re.compile(r"(?:^|[\s/'\"])python[\d.]*(?:[\s'\"]|$)")
_WRAPPERS = ("env", "sh", "bash")


class Loading:
    def __init__(self, roots: Roots, folder: Path) -> None:
        self._roots = roots
        self._folder = folder
        self._log = folder / "modules"
        self._seen: set[str] = set()
        self._missed: set[str] = set()
        self._pythons_started = 0
        self._stat = os.stat

    def start(self) -> None:
        self._folder.mkdir()
        self._log.touch()
        roots = self._roots
        given = (roots.own, roots.other, roots.project, roots.plugin)
        call = f"start_subprocess(Roots(*{given!a}), {str(self._log)!a})"
        (self._folder / "sitecustomize.py").write_text(f"{Path(redirect.__file__).read_text()}\n{call}\n")
        os.environ["PYTHONPATH"] = self._python_path(os.environ.get("PYTHONPATH"))
        self._watch_subprocesses()
        os.stat = _NotingMisses(self._stat, self._missed.add)
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if self._stat in functions:
                functions.add(os.stat)
        if roots.is_copy:
            redirect.Redirect(roots, str(self._log)).install()

    def out_of_the_way(self) -> AbstractContextManager[None]:
        """Hold this around timed calls."""
        return patching.attribute(os, "stat", self._stat)

    def _python_path(self, given: Any) -> str:
        others = [each for each in os.fsdecode(given or "").split(os.pathsep) if each and each != str(self._folder)]
        return os.pathsep.join([str(self._folder), *others])

    def _watch_subprocesses(self) -> None:
        """Keep our `sitecustomize` in an environment that a test has changed, and count the Pythons that it starts."""
        start = subprocess.Popen.__init__

        @functools.wraps(start)
        def started(process: Any, args: Any, *more: Any, **options: Any) -> None:
            given = os.environ if options.get("env") is None else options["env"]
            if len(more) < 10:  # Otherwise `env` is among them.
                options["env"] = {**given, "PYTHONPATH": self._python_path(given.get("PYTHONPATH"))}
            start(process, args, *more, **options)
            words = [str(word) for word in (args if isinstance(args, list | tuple) else [args])]
            if _PYTHON.search(" ".join(words) if os.path.basename(words[0]) in _WRAPPERS else words[0]):
                self._pythons_started += 1

        subprocess.Popen.__init__ = started  # type: ignore[assignment,method-assign]

    def take(self, *, look: bool = True) -> Loaded:
        """Return what has happened since the last call. Without `look`, this process's own modules are left out."""
        fields = os.fsdecode(self._log.read_bytes()).split("\0")
        self._log.write_bytes(b"")
        logged = list(zip(fields[::2], fields[1::2], strict=False))
        own, foreign, outside, not_found = {}, {}, {}, set()
        for file, name in (*_modules(), *logged, *_libraries()) if look else logged:
            if name == redirect.NOT_FOUND:
                not_found.add(file)
            elif file and file not in self._seen:
                self._seen.add(file)
                tree = self._roots.tree_of(file)
                if tree == self._roots.own:
                    own[os.path.relpath(os.path.realpath(file), tree)] = name
                elif tree:
                    foreign[file] = name
                elif not file.startswith((self._roots.plugin, str(self._folder))):
                    outside[file] = name
        inside = os.path.join(self._roots.own, "")
        missed = frozenset(path.removeprefix(inside) for path in list(self._missed) if path.startswith(inside))
        not_found_inside = frozenset(path.removeprefix(inside) for path in not_found if path.startswith(inside))
        escaped = self._pythons_started > logged.count(redirect.STARTED)
        self._missed.clear()
        self._pythons_started = 0
        return Loaded(own, foreign, outside, missed, not_found_inside, escaped)


class _NotingMisses:
    """`os.stat`, which is behind every test of whether a path exists. An object, so that it never binds as a method."""

    def __init__(self, stat: Callable[..., os.stat_result], note: Callable[[str], None]) -> None:
        self._stat, self._note = stat, note

    def __call__(self, path: Any, **options: Any) -> os.stat_result:
        try:
            return self._stat(path, **options)
        except FileNotFoundError:
            with suppress(OSError):
                self._note(os.path.abspath(os.fsdecode(path)))
            raise


def _modules() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        # Not getattr, which lazy modules answer by importing.
        is_module = issubclass(type(module), ModuleType)
        file = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
        if isinstance(file, str) and os.path.isabs(file) and not redirect.is_standard(file):
            yield file, name


def _libraries() -> Iterator[tuple[str, str]]:
    """Yield the libraries in this process, those loaded by ctypes included. Only Linux lists them."""
    with suppress(OSError):
        for file in re.findall(rb"^\S+ ..x.(?: \S+){3} +(/.+)$", Path("/proc/self/maps").read_bytes(), re.MULTILINE):
            yield os.fsdecode(file), ""


def versions() -> dict[str, str]:
    """Return the version of Python, and of each distribution that a loaded module is from."""
    homes = metadata.packages_distributions()
    names = {name for module in list(sys.modules) for name in homes.get(module, ()) if name}
    return {"Python": sys.version.split()[0], **{name: metadata.version(name) for name in sorted(names)}}

"""Make a Python process import from one side's tree.

This file stands alone, and imports next to nothing: it is also the `sitecustomize` of every Python that a side
starts, where whatever it costs may be timed.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType

#: The log's entry for a Python that has started with this file.
STARTED = ("", "started")
#: In the log, this stands for the name of a module that was not found.
NOT_FOUND = "not found"
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")


def is_standard(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file


def _is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


class Roots:
    """The trees that a side knows of, as real paths. Any two may be the same."""

    def __init__(self, own: str, other: str, project: str, plugin: str) -> None:
        self.own = own
        #: The other side's.
        self.other = other
        #: The working tree, which the command line and an editable install point into.
        self.project = project
        #: This package, which is in no tree even where the project is the plugin itself.
        self.plugin = plugin
        self.is_copy = own != project

    def tree_of(self, path: str) -> str | None:
        """Return the tree whose code a path is. An environment that lies inside a tree is not part of it."""
        real, trees = os.path.realpath(path), (self.own, self.other, self.project)
        if not (holders := [tree for tree in trees if _is_inside(real, tree)]):
            return None
        if _is_inside(real, self.plugin) and not _is_inside(real, os.path.join(self.plugin, "suite")):
            return None
        tree = max(holders, key=len)
        environments = map(os.path.realpath, (sys.prefix, sys.base_prefix))
        if any(len(each) > len(tree) and _is_inside(real, each) for each in environments):
            return None
        return None if "site-packages" in real[len(tree) :].split(os.sep) else tree

    def twin(self, path: str | os.PathLike[str]) -> str:
        """Return this side's counterpart of a path in the working tree, and any other path as it is."""
        path = os.fspath(path)
        if self.tree_of(path) != self.project:
            return path
        return self.own + os.path.realpath(path)[len(self.project) :]


class Redirect:
    """An import finder that sends to this side's tree what any other would find in the working tree.

    An editable install reaches the working tree through `sys.path`, through a finder of its own, or through links.
    """

    def __init__(self, roots: Roots, log: str) -> None:
        self._roots = roots
        self._log = log

    def install(self) -> None:
        sys.path[:] = [there if os.path.exists(there := self._roots.twin(entry)) else entry for entry in sys.path]
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        later = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if not spec:
            self.not_found(name, sys.path if path is None else path)
        if not (spec and spec.has_location and spec.origin):
            return spec
        # The working tree's own processes make the same look-up, so that importing costs both sides the same.
        if self._roots.tree_of(spec.origin) != self._roots.project or not self._roots.is_copy:
            return spec
        there = self._roots.twin(spec.origin)
        if os.path.exists(there):
            return importlib.util.spec_from_file_location(name, there)
        # A module may have become a package, or be built for another Python.
        folder = os.path.dirname(os.path.dirname(there) if spec.submodule_search_locations else there)
        if found := PathFinder.find_spec(name, [folder]):
            return found
        self.not_found(name, [folder])
        raise ModuleNotFoundError(
            f"The base tree has no module {name!r}. If it is built or generated, pass --accel-gate-setup=CMD.",
            name=name,
        )

    def not_found(self, name: str, folders: Sequence[str]) -> None:
        for folder in folders:
            self.write(os.path.abspath(os.path.join(folder, name.rpartition(".")[2])), NOT_FOUND)

    def write(self, file: str, name: str) -> None:
        try:
            with open(self._log, "ab") as log:
                log.write(os.fsencode(f"{file}\0{name}\0"))
        except OSError:  # The process has outlived the gate, or is sandboxed.
            pass


class _Logging(Redirect):
    """Writes down each module as it is found. A process that is terminated could not do that on its way out."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = super().find_spec(name, path, target)
        if spec and spec.has_location and spec.origin and not is_standard(spec.origin):
            self.write(spec.origin, name)
        return spec


def start_subprocess(roots: Roots, log: str) -> None:
    """Run the `sitecustomize` that ours hides, redirect imports, and log what is loaded."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    ours = sys.modules[__name__]
    if (hidden := PathFinder.find_spec("sitecustomize")) and hidden.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules["sitecustomize"])
    sys.modules["_accelbench_redirect"] = ours
    finder = _Logging(roots, log)
    finder.write(*STARTED)
    finder.install()

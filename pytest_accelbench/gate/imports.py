"""Make a side import its own tree's code, and find out whether it did."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from .messages import Strays

_PLUGIN = Path(__file__).resolve().parents[1]


@cache
def _real(path: str) -> Path:
    return Path(os.path.realpath(path))


@dataclass(frozen=True)
class Roots:
    """The trees that a side knows of. Any two may be the same."""

    own: str
    #: The other side's.
    other: str
    #: The working tree, which the command line and an editable install point into.
    project: str

    @property
    def is_copy(self) -> bool:
        return self.own != self.project

    def tree_of(self, path: str) -> str | None:
        """Return the tree whose code a path is. An environment inside a tree, and the plugin itself, are in none."""
        return _tree_of(path, (self.own, self.other, self.project))

    def twin(self, path: str | Path) -> str:
        """Return this side's counterpart of a path in the working tree, and any other path as it is."""
        if self.tree_of(str(path)) != self.project:
            return str(path)
        return str(self.own / _real(str(path)).relative_to(self.project))


@cache
def _tree_of(path: str, trees: tuple[str, ...]) -> str | None:
    real = _real(path)
    if real.is_relative_to(_PLUGIN) and not real.is_relative_to(_PLUGIN / "suite"):
        return None
    environments = (str(_real(sys.prefix)), str(_real(sys.base_prefix)))
    innermost = max((each for each in (*trees, *environments) if real.is_relative_to(each)), key=len, default=None)
    if innermost not in trees or "site-packages" in real.relative_to(innermost).parts:
        return None
    return innermost


class Redirect:
    """An import finder that sends to this side's tree what any other would find in the working tree.

    An editable install reaches the working tree through `sys.path`, through a finder of its own, or through links.
    """

    def __init__(self, roots: Roots) -> None:
        self._roots = roots

    def install(self) -> None:
        sys.path[:] = [there if os.path.exists(there := self._roots.twin(entry)) else entry for entry in sys.path]
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if not (spec and spec.has_location and spec.origin and self._roots.tree_of(spec.origin) == self._roots.project):
            return spec
        there = Path(self._roots.twin(spec.origin))
        if there.exists():
            return importlib.util.spec_from_file_location(name, there)
        # A module may have become a package, or be built for another Python.
        folder = there.parents[1] if spec.submodule_search_locations else there.parent
        if found := PathFinder.find_spec(name, [str(folder)]):
            return found
        raise ModuleNotFoundError(
            f"The base tree has no module {name!r}. If it is built or generated, pass --accel-gate-setup=CMD.",
            name=name,
        )


def strays(roots: Roots, rootdir: Path) -> Strays:
    if roots.own == roots.other:
        return Strays()
    foreign, installed = {}, {}
    tops = {Path(roots.own), rootdir}
    homes = tuple(home for top in tops for home in (top, top / "src") if not (home / "__init__.py").exists())
    for name, module in list(sys.modules.items()):
        # Not getattr, which lazy modules answer by importing.
        file = object.__getattribute__(module, "__dict__").get("__file__") if type(module) is ModuleType else None
        if not isinstance(file, str) or not os.path.isabs(file):
            continue
        tree = roots.tree_of(file)
        if tree is None and "." not in name and _is_project_package(name, homes):
            installed[name] = file
        elif tree not in (None, roots.own):
            foreign[name] = file
    return Strays(foreign, installed)


@cache
def _is_project_package(name: str, homes: tuple[Path, ...]) -> bool:
    if name in sys.stdlib_module_names or name == _PLUGIN.name:
        return False
    return any((home / name / "__init__.py").exists() or (home / f"{name}.py").exists() for home in homes)

"""Make the base side import the base's code, and find out whether each side imported its own."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_PLUGIN = Path(__file__).resolve().parents[1]


@cache
def _real(path: str) -> Path:
    return Path(os.path.realpath(path))


@cache
def belongs(path: str, tree: Path, other: Path) -> bool:
    """Tell whether a path is project code of `tree`: not of an environment, or of a tree, that lies inside it."""
    real = _real(path)
    if not real.is_relative_to(tree) or "site-packages" in real.relative_to(tree).parts:
        return False
    if real.is_relative_to(_PLUGIN) and not real.is_relative_to(_PLUGIN / "suite"):
        return False
    inner = (other, _real(sys.prefix), _real(sys.base_prefix))
    return not any(each != tree and each.is_relative_to(tree) and real.is_relative_to(each) for each in inner)


def twin(path: str, head: Path, base: Path) -> str:
    """Return the base tree's counterpart of a path in the head tree, and any other path as it is."""
    return str(base / _real(path).relative_to(head)) if belongs(path, head, base) else path


class Redirect:
    """An import finder that sends to the base tree what any other would find in the head tree.

    An editable install reaches the head tree through `sys.path`, through a finder of its own, or through links.
    """

    def __init__(self, head: Path, base: Path) -> None:
        self._head, self._base = head, base

    def install(self) -> None:
        sys.path[:] = [there if os.path.exists(there := self._twin(entry)) else entry for entry in sys.path]
        sys.meta_path.insert(0, self)

    def _twin(self, path: str) -> str:
        return twin(path, self._head, self._base)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if not (spec and spec.has_location and spec.origin and belongs(spec.origin, self._head, self._base)):
            return spec
        there = Path(self._twin(spec.origin))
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


def strays(own: Path, other: Path, rootdir: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Return the modules loaded from the other tree, and the project's packages loaded from neither."""
    foreign, installed = {}, {}
    homes = [home for root in {own, rootdir} for home in (root, root / "src") if not (home / "__init__.py").exists()]
    for name, module in list(sys.modules.items()):
        # Not getattr, which lazy modules answer by importing.
        file = object.__getattribute__(module, "__dict__").get("__file__") if type(module) is ModuleType else None
        if not isinstance(file, str) or not os.path.isabs(file):
            continue
        if belongs(file, other, own):
            foreign[name] = file
        elif "." not in name and not belongs(file, own, other) and _is_project_package(name, tuple(homes)):
            installed[name] = file
    return foreign, installed


@cache
def _is_project_package(name: str, homes: tuple[Path, ...]) -> bool:
    if name in sys.stdlib_module_names or name == _PLUGIN.name:
        return False
    return any((home / name / "__init__.py").exists() or (home / f"{name}.py").exists() for home in homes)

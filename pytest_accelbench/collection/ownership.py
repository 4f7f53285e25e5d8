"""Whose marker is it? A project may have its own `fwd`, `bwd`, `fwd_bwd`, `spmd` or `accel`. This needs no torch."""

import re
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest

from ..errors import BadValue
from ..options import MARKERS, MODES, SHARED_MARKERS, declared_markers
from .keywords import ACCEL, mesh_axes

#: Set on a test that asks for one of our fixtures only as it runs.
ASKED_LATE = pytest.StashKey[bool]()


def has_our_fixture(node: pytest.Item) -> bool:
    return "_accel_case" in getattr(node, "fixturenames", ()) or ASKED_LATE in node.stash


class Ownership:
    def __init__(self, config: pytest.Config) -> None:
        self._declared = declared_markers(config)
        ours = {name + text for name, text in MARKERS.items()}
        lines = [line for line in config.getini("markers") if line not in ours and "accelbench" not in line]
        #: The names that the project, or another plugin, has registered too.
        self._contested = {re.split(r"[:(]", line)[0].strip() for line in lines} & set(SHARED_MARKERS)
        self._names_in_use: set[str] = set()
        self._files_in_use: dict[Path, bool] = {}

    def learn(self, items: Iterable[pytest.Item]) -> None:
        """Note how the tests that use our fixtures are marked, as evidence about those that use none."""
        for item in items:
            if has_our_fixture(item):
                self._files_in_use[item.path] = True
                self._names_in_use |= {mark.name for mark in item.iter_markers() if _fits(mark)}

    def is_ours(self, mark: pytest.Mark, node: pytest.Item) -> bool:
        if mark.name not in SHARED_MARKERS:
            return mark.name in MARKERS
        if self._declared is not None:
            return mark.name in self._declared
        contested = mark.name in self._contested
        if not _fits(mark):  # Where nobody else claims it and we are in use, it is ours with a mistake in it.
            return not contested and self._in_use_around(node)
        if has_our_fixture(node) or _is_distinctive(mark):
            return True
        if contested:
            return mark.name in self._names_in_use or self._in_use_around(node)
        return find_spec("torch") is not None

    def doubtful(self, items: Iterable[pytest.Item]) -> Iterator[str]:
        """Yield the names of the markers that were left to the project, though they could have been ours."""
        if self._declared is None and any(self._files_in_use.values()):
            for item in items:
                for mark in item.iter_markers():
                    if mark.name in self._contested and _fits(mark) and not self.is_ours(mark, item):
                        yield mark.name

    def _in_use_around(self, node: pytest.Item) -> bool:
        """Tell whether the test, or its file, uses our fixtures or imports from us."""
        if has_our_fixture(node):
            return True
        if node.path not in self._files_in_use:
            module = getattr(node, "module", None)
            self._files_in_use[node.path] = module is not None and any(map(_is_from_us, list(vars(module).values())))
        return self._files_in_use[node.path]


def _is_from_us(value: object) -> bool:
    if type(value) is ModuleType:
        home = value.__name__
    elif type(value) in (type, type(_is_from_us)):  # Anything else may be a proxy that acts on being looked at.
        home = value.__module__
    else:
        return False
    return str(home).partition(".")[0] == "pytest_accelbench"


def _fits(mark: pytest.Mark) -> bool:
    """Tell whether a marker's arguments have the form that ours takes."""
    if mark.name in MODES:
        return not (mark.args or mark.kwargs)
    if mark.name == "spmd":
        return mesh_axes(mark) is not None
    return mark.name == "accel" and not mark.args and (not mark.kwargs or not ACCEL.keys().isdisjoint(mark.kwargs))


def _is_distinctive(mark: pytest.Mark) -> bool:
    """Tell whether a marker that fits has arguments that no other marker of its name is likely to take."""
    if mark.name == "spmd":
        return -1 in mark.kwargs.values()
    if mark.kwargs.keys() <= {"device"} or not mark.kwargs.keys() <= ACCEL.keys():
        return False
    try:
        for name, value in mark.kwargs.items():
            ACCEL[name](value)
    except BadValue:
        return False
    return True


_OWNERSHIP = pytest.StashKey[Ownership]()


def ownership_of(config: pytest.Config) -> Ownership:
    if _OWNERSHIP not in config.stash:
        config.stash[_OWNERSHIP] = Ownership(config)
    return config.stash[_OWNERSHIP]

"""Tell our `fwd`, `bwd`, `fwd_bwd`, `spmd` and `accel` markers from a project's own. This needs no torch.

A marker whose arguments ours takes is ours if the test's file uses the plugin, if only ours takes those arguments,
or if the project has not registered the name and torch is installed. Any other marker is the project's, but in a file
that uses the plugin it is refused as a mistake if its name is not registered or a keyword is one of ours misspelt.
"""

import difflib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, ModuleType

import pytest

from .._compat.pytest import is_our_fixture
from ..errors import BadValue
from ..options import FIXTURES, MARKERS, MODES, SHARED_MARKERS, declared_markers
from .keywords import ACCEL, mesh_axes

#: Set on a test that asks for one of our fixtures only as it runs.
ASKED_LATE = pytest.StashKey[bool]()


def has_our_fixture(node: pytest.Item) -> bool:
    return "_accel_case" in getattr(node, "fixturenames", ()) or ASKED_LATE in node.stash


class Ownership:
    """Applies the rule above to one run's markers, unless the ini key `accel_markers` lists ours."""

    def __init__(self, config: pytest.Config) -> None:
        self._declared = declared_markers(config)
        ours = {name + text for name, text in MARKERS.items()}
        lines = [line for line in config.getini("markers") if line not in ours and "accelbench" not in line]
        #: The names that the project, or another plugin, has registered.
        self._registered = {re.split(r"[:(]", line)[0].strip() for line in lines} & set(SHARED_MARKERS)
        self._using_files: dict[Path, bool] = {}

    def is_ours(self, mark: pytest.Mark, node: pytest.Item) -> bool:
        """A mistake in our marker counts as ours too, so that reading its arguments refuses it."""
        if mark.name not in SHARED_MARKERS:
            return mark.name in MARKERS
        if self._declared is not None:
            return mark.name in self._declared
        is_free = mark.name not in self._registered
        if _ours_takes(mark):
            return _only_ours_takes(mark) or self._uses_plugin(node) or (is_free and find_spec("torch") is not None)
        return (is_free or _has_misspelling(mark)) and self._uses_plugin(node)

    def doubtful(self, items: Iterable[pytest.Item]) -> Iterator[str]:
        """Yield the names of the markers that were left to the project, though they could have been ours."""
        if self._declared is None and "torch" in sys.modules:
            for item in items:
                for mark in item.iter_markers():
                    if mark.name in self._registered and _ours_takes(mark) and not self.is_ours(mark, item):
                        yield mark.name

    def _uses_plugin(self, node: pytest.Item) -> bool:
        """Tell whether the test, or its file, uses our fixtures or imports from us, whichever tests are selected."""
        if has_our_fixture(node):
            return True
        if node.path not in self._using_files:
            values = list(vars(getattr(node, "module", None) or ModuleType("")).values())
            names = {name for value in values for name in _fixture_names(value)}.intersection(FIXTURES)
            uses_fixture = any(is_our_fixture(node, name) for name in names)
            self._using_files[node.path] = uses_fixture or any(map(_is_from_us, values))
        return self._using_files[node.path]


def _fixture_names(value: object) -> Iterator[str]:
    """Yield the fixtures that a test function, or those of a test class, ask for."""
    if type(value) is type and value.__name__.startswith("Test"):
        for member in vars(value).values():
            yield from _fixture_names(member)
    elif type(value) is FunctionType and value.__name__.startswith("test"):
        given = [mark.args[0] for mark in getattr(value, "pytestmark", ()) if mark.name == "parametrize" and mark.args]
        yield from set(inspect.signature(value).parameters).difference(re.findall(r"\w+", str(given)))


def _is_from_us(value: object) -> bool:
    if type(value) is ModuleType:
        home = value.__name__
    elif type(value) in (type, FunctionType):  # Anything else may be a proxy that acts on being looked at.
        home = value.__module__
    else:
        return False
    return str(home).partition(".")[0] == "pytest_accelbench"


def _ours_takes(mark: pytest.Mark) -> bool:
    """Tell whether a marker's arguments have the form that ours takes."""
    if mark.name in MODES:
        return not (mark.args or mark.kwargs)
    if mark.name == "spmd":
        return mesh_axes(mark) is not None
    return mark.name == "accel" and not mark.args and mark.kwargs.keys() <= ACCEL.keys()


def _has_misspelling(mark: pytest.Mark) -> bool:
    unknown = mark.kwargs.keys() - ACCEL.keys() if mark.name == "accel" else ()
    return any(difflib.get_close_matches(keyword, ACCEL, cutoff=0.75) for keyword in unknown)


def _only_ours_takes(mark: pytest.Mark) -> bool:
    """Tell whether the arguments are specific to this plugin: an axis of -1, or a valid keyword besides `device`."""
    if mark.name == "spmd":
        return -1 in mark.kwargs.values()
    if mark.kwargs.keys() <= {"device"}:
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

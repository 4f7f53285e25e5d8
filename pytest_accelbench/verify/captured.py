"""Find what a function keeps between calls outside its arguments, and take that away for a while."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .._compat.torch import is_fully_sharded
from ..state.contents import IMMUTABLE, closure_of
from ..state.objects import Node, walk
from ..state.snapshots import Bindings, Snapshot

_CALLS_DEEP = 4
_LIBRARIES = {"torch", "torch_xla", "triton", "numpy", "pytest", "_pytest", "pytest_benchmark", "pytest_accelbench"}
_SUITE = "pytest_accelbench.suite"
_CACHED: Any = type(functools.cache(len))
_UNSET = object()


class CapturedState:
    """What a function reaches through closures, globals and classes, as it is before the first call."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._nodes = _reached_from(fn)
        self._first = self._snapshots()
        caches = (node.value for node in self._nodes.values() if type(node.value) is _CACHED)
        self._misses = {cache: cache.cache_info().misses for cache in caches}

    def _snapshots(self) -> list[Snapshot]:
        found: list[Snapshot] = [
            *map(_Attributes, _namespaces_of(each.value for each in self._nodes.values()).values())
        ]
        for node in self._nodes.values():
            if inspect.isfunction(node.value):
                found += map(_Cell, node.value.__closure__ or ())
                found += [_Global(node.value.__globals__, name) for name in _names_in(node.value)]
            elif node.contents and not isinstance(node.value, (*IMMUTABLE, DistributedDataParallel)):
                found.append(Bindings(node.value))
        return found

    def _filled_caches(self) -> list[Any]:
        return [cache for cache, misses in self._misses.items() if cache.cache_info().misses != misses]

    def changed(self) -> bool:
        return bool(self._filled_caches()) or any(snapshot.changed() for snapshot in self._first)

    def tensors(self) -> list[torch.Tensor]:
        """Return the tensors that the function held before its first call, other than parameters."""
        values = (node.value for node in self._nodes.values())
        return [each for each in values if isinstance(each, torch.Tensor) and not isinstance(each, torch.nn.Parameter)]

    def numbers(self) -> list[float]:
        """Return the Python floats that the function held before its first call."""
        held = (each for node in self._nodes.values() if node.contents for each in node.contents.values())
        return [each for each in held if type(each) is float]

    def has_new_tensors(self) -> bool:
        now = _reached_from(self._fn)
        return any(isinstance(now[identity].value, torch.Tensor) for identity in now.keys() - self._nodes.keys())

    @contextmanager
    def reset(self) -> Iterator[None]:
        """Go back to the state before the first call, for the block. An `lru_cache` that grew is emptied for good."""
        with ExitStack() as stack:
            changed = [pair for pair in zip(self._first, self._snapshots(), strict=True) if pair[0].changed()]
            for first, latest in changed:
                stack.callback(latest.restore)
                first.restore()
            for cache in self._filled_caches():
                self._misses[cache] = -1  # Emptying it resets its count.
                stack.callback(cache.cache_clear)
                cache.cache_clear()
            yield


class _Cell:
    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell
        self._value = self._now()

    def _now(self) -> object:
        with suppress(ValueError):
            return self._cell.cell_contents
        return _UNSET

    def changed(self) -> bool:
        return self._now() is not self._value

    def restore(self) -> None:
        if self._value is _UNSET:
            del self._cell.cell_contents
        else:
            self._cell.cell_contents = self._value


class _Global:
    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self._namespace, self._name = namespace, name
        self._value = namespace.get(name, _UNSET)

    def changed(self) -> bool:
        return self._namespace.get(self._name, _UNSET) is not self._value

    def restore(self) -> None:
        if self._value is _UNSET:
            self._namespace.pop(self._name, None)
        else:
            self._namespace[self._name] = self._value


class _Attributes:
    """The attributes of a class or of a Python module."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._values = self._now()

    def _now(self) -> dict[str, object]:
        # Python adds dunder names, and imports add submodules.
        items = list(vars(self._owner).items())
        return {name: value for name, value in items if not (name.startswith("__") or _is_python_module(value))}

    def changed(self) -> bool:
        now = self._now()
        return now.keys() != self._values.keys() or any(now[name] is not self._values[name] for name in now)

    def restore(self) -> None:
        now = self._now()
        for name in now.keys() - self._values.keys():
            delattr(self._owner, name)
        for name, value in self._values.items():
            if now.get(name, _UNSET) is not value:
                setattr(self._owner, name, value)


def _reached_from(fn: Callable[..., Any]) -> dict[int, Node]:
    """Return the objects that `fn` can reach, by id. Of a class or a Python module, follow what reached code names."""
    nodes: dict[int, Node] = {}
    namespaces: dict[int, Any] = {}
    names = {"__call__", "forward", "backward"}
    roots: list[object] = [fn]
    for _ in range(_CALLS_DEEP + 1):
        found = walk(tuple(roots), skip=lambda value: id(value) in nodes or is_fully_sharded(value))
        latest = {id(node.value): node for node in found if id(node.value) not in nodes}
        nodes.update(latest)
        values = [node.value for node in latest.values()]
        names.update(*(_names_in(value) for value in values if inspect.isfunction(value)))
        namespaces |= _namespaces_of(values)
        roots = [each for value in values for each in _reached_by(value)]
        roots += [vars(owner)[name] for owner in namespaces.values() for name in sorted(names & vars(owner).keys())]
    return nodes


def _reached_by(value: Any) -> list[object]:
    if type(value) is _CACHED:
        return [value.__wrapped__]
    if type(value) in (staticmethod, classmethod):
        return [value.__func__]
    if type(value) is property:
        return [value.fget]
    if not inspect.isfunction(value):
        return []
    named = [value.__globals__.get(name) for name in _names_in(value)]
    return [*closure_of(value).values(), vars(value), value.__defaults__, *named]


def _namespaces_of(values: Iterable[Any]) -> dict[int, Any]:
    """Return the Python modules and classes among `values`, the classes of the rest, and all their bases, by id."""
    found: dict[int, Any] = {}
    for value in values:
        if _is_python_module(value):
            found |= {} if _is_library(vars(value).get("__name__")) else {id(value): value}
        else:
            bases = (value if issubclass(type(value), type) else type(value)).__mro__
            found |= {id(base): base for base in bases if not _is_library(base.__module__)}
    return found


def _names_in(function: types.FunctionType) -> list[str]:
    """Return the globals and attributes that a function may look up, in its nested functions too."""
    names: list[str] = []
    pending = [] if _is_library(function.__globals__.get("__name__")) else [function.__code__]
    while pending:
        code = pending.pop()
        names += code.co_names
        pending += (each for each in code.co_consts if isinstance(each, types.CodeType))
    return names


def _is_python_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType)


def _is_library(module_name: object) -> bool:
    """Tell whether a module belongs to a library that stores no kernel's results."""
    name = str(module_name)
    package = name.partition(".")[0]
    return package in sys.stdlib_module_names or (package in _LIBRARIES and not name.startswith(_SUITE))

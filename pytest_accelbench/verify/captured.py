"""Find what a function keeps between calls outside its arguments, and take that away for a while."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .._compat.torch import is_fully_sharded
from ..state.objects import BUILT_WHOLE, Node, closure_of, walk
from ..state.snapshots import Bindings, Snapshot

_CALLS_DEEP = 3
_CACHED: Any = type(functools.cache(len))
_UNSET = object()


class CapturedState:
    """What a function reaches through its closure and its globals, as it is before the first call."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._nodes = _reached_from(fn)
        self._first = self._snapshots()
        caches = (node.value for node in self._nodes.values() if type(node.value) is _CACHED)
        self._misses = {cache: cache.cache_info().misses for cache in caches}

    def _snapshots(self) -> list[Snapshot]:
        found: list[Snapshot] = []
        for node in self._nodes.values():
            if inspect.isfunction(node.value):
                found += map(_Cell, node.value.__closure__ or ())
                found += [_Global(node.value.__globals__, name) for name in _global_names(node.value)]
            elif node.contents and not isinstance(node.value, (*BUILT_WHOLE, DistributedDataParallel)):
                found.append(Bindings(node.value))
        return found

    def _filled_caches(self) -> list[Any]:
        return [cache for cache, misses in self._misses.items() if cache.cache_info().misses != misses]

    def changed(self) -> bool:
        return bool(self._filled_caches()) or any(snapshot.changed() for snapshot in self._first)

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


def _reached_from(fn: Callable[..., Any]) -> dict[int, Node]:
    nodes = latest = {id(node.value): node for node in walk(fn, skip=is_fully_sharded)}
    for _ in range(_CALLS_DEEP):
        roots = [each for node in latest.values() for each in _reached_by(node.value)]
        found = (node for node in walk(tuple(roots), skip=is_fully_sharded))
        latest = {id(node.value): node for node in found if id(node.value) not in nodes}
        nodes = nodes | latest
    return nodes


def _reached_by(value: Any) -> list[object]:
    if type(value) is _CACHED:
        return [value.__wrapped__]
    if not inspect.isfunction(value):
        return []
    named = [value.__globals__.get(name) for name in _global_names(value)]
    return [*closure_of(value).values(), vars(value), value.__defaults__, *named]


def _global_names(function: types.FunctionType) -> tuple[str, ...]:
    """Return the names that a function may look up. torch and the standard library store no kernel's results."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return () if package == "torch" or package in sys.stdlib_module_names else function.__code__.co_names

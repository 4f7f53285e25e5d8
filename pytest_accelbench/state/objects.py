"""Look inside any object: what it holds, at any depth, and under which paths."""

import argparse
import collections
import dataclasses
import enum
import functools
import logging
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from .._compat.torch import MODULE_TABLES, is_wrapper_subclass
from .._util.containers import leaves

ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
_LONG = 1000
_MUTABLE: tuple[Any, ...] = (collections.OrderedDict, dict, list, collections.deque, set)
#: These cannot be changed once they are made.
BUILT_WHOLE = (tuple, frozenset, types.MappingProxyType, types.MethodType, types.FunctionType, functools.partial)
_DATA = (
    *_MUTABLE,
    *(tuple, frozenset, types.MappingProxyType, types.SimpleNamespace, argparse.Namespace),
    *(collections.UserDict, collections.UserList, collections.ChainMap, torch.nn.Module, torch.Tensor),
)
# The objects of these packages run things. They hold no inputs, and to copy or rewind one would break it.
_MACHINERY = re.compile(
    r"_pytest\.|pluggy\.|pytest_(?!accelbench\.suite)|triton\.|torch_xla\.|torch$|"
    r"torch\.(_|distributed\.|fx\.|jit\.|cuda\.|profiler\.)"
)


@dataclass
class Contents:
    """What an object holds directly."""

    #: A mapping's keys, in the order of `items`.
    keys: list[Any] | None = None
    items: list[Any] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)

    def values(self) -> list[Any]:
        return [*self.items, *self.attributes.values()]

    def mapped(self, function: Callable[[Any], Any]) -> "Contents":
        return Contents(
            None if self.keys is None else [function(key) for key in self.keys],
            [function(item) for item in self.items],
            {name: function(value) for name, value in self.attributes.items()},
        )


@functools.lru_cache(maxsize=1024)
def _is_opaque(kind: type) -> bool:
    if issubclass(kind, type | types.ModuleType | enum.Enum | logging.Filterer | threading.Thread):
        return True
    if issubclass(kind, _DATA):
        return False
    home = str(kind.__module__)
    in_standard_library = home.partition(".")[0] in sys.stdlib_module_names and not dataclasses.is_dataclass(kind)
    return in_standard_library or bool(_MACHINERY.match(home))


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> dict[str, Any]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def _instance_dict(value: object) -> dict[str, Any] | None:
    with suppress(AttributeError, TypeError):
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
        return found
    return None


def container_type(value: object) -> Any:
    """Return the built-in type to read and write through, since a subclass may refuse or do more."""
    return next((base for base in _MUTABLE if issubclass(type(value), base)), None)


def contents_of(value: Any) -> Contents | None:
    """Return what `value` holds, or `None` if it cannot be looked into."""
    kind: Any = type(value)
    if kind is types.MethodType:
        return Contents(attributes={"__self__": value.__self__, "__func__": value.__func__})
    if issubclass(kind, functools.partial):
        return Contents(attributes={"func": value.func, "args": value.args, "keywords": value.keywords})
    if kind is types.FunctionType:
        return Contents(attributes={"__wrapped__": value.__wrapped__} if hasattr(value, "__wrapped__") else {})
    if _is_opaque(kind) or _loads_on_the_host(value):
        return None
    if issubclass(kind, torch.Tensor):
        attached = {} if is_wrapper_subclass(value) else dict(vars(value))
        return Contents(attributes=attached | ({"grad": value.grad} if value.is_leaf else {}))
    own, base = _instance_dict(value), container_type(value)
    attributes = dict(own or {})
    for name, slot in _slots(kind).items():
        with suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    if issubclass(kind, dict | types.MappingProxyType):
        return Contents(list((base or kind).keys(value)), list((base or kind).values(value)), attributes)
    if base or issubclass(kind, tuple | frozenset):
        return Contents(None, list(value), attributes)
    return Contents(attributes=attributes) if own is not None or _slots(kind) else None


def _loads_on_the_host(value: object) -> bool:
    return isinstance(value, torch.utils.data.DataLoader) and bool(value.num_workers or value.pin_memory)


def fill(target: Any, contents: Contents) -> None:
    """Make a mutable object hold exactly `contents`."""
    base, attributes = container_type(target), dict(contents.attributes)
    if isinstance(target, torch.Tensor):
        if "grad" in attributes:
            target.grad = attributes.pop("grad")
        if is_wrapper_subclass(target):  # Its attributes are its insides.
            return
    if base:
        base.clear(target)
        if contents.keys is not None:
            for key, item in zip(contents.keys, contents.items, strict=True):
                base.__setitem__(target, key, item)
        else:
            (base.update if base is set else base.extend)(target, contents.items)
    kind: type = type(target)
    for name, slot in _slots(kind).items():
        if name in attributes:
            slot.__set__(target, attributes.pop(name))
        else:
            with suppress(AttributeError):
                slot.__delete__(target)
    if (own := _instance_dict(target)) is not None:
        for name in own.keys() - attributes.keys():
            del own[name]
        own.update(attributes)


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    held = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # A variable that is not yet assigned.
            held[name] = cell.cell_contents
    return held


@dataclass(frozen=True)
class Node:
    path: str
    value: Any
    contents: Contents | None
    #: The objects that it holds, by path. Numbers and strings are left out.
    members: list[tuple[str, Any]]


def named(value: object, contents: Contents, path: str, *, atoms: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield what an object holds, with paths such as `cache.layers[0].keys`."""
    if atoms or not ATOMS.issuperset(map(type, contents.items)):
        for key, item in zip(contents.keys or range(len(contents.items)), contents.items, strict=True):
            if atoms or type(item) not in ATOMS:
                yield f"{path}[{key!r}]" if type(key) in ATOMS else f"{path}[{type(key).__name__}]", item
    if isinstance(value, torch.nn.Module):
        for table in (contents.attributes.get(name) for name in MODULE_TABLES):
            for name, member in table.items() if hasattr(table, "items") else ():  # type: ignore[union-attr]
                if member is not None:
                    yield f"{path}.{name}", member
    for name, member in contents.attributes.items():
        if atoms and name in MODULE_TABLES:
            continue
        if atoms or type(member) not in ATOMS:
            yield path if name in ("__self__", "__wrapped__") else f"{path}.{name}", member


def walk(root: object, path: str = "", skip: Callable[[Any], bool] = lambda value: False) -> list[Node]:
    """Return every object that `root` holds at any depth, each once. What `skip` picks is not looked into.

    A closure is the test's own business, but for a function that a module holds, such as a patched `forward`.
    """
    nodes: dict[int, Node] = {}
    pending = [(path, root, False)]
    while pending:
        path, value, in_module = pending.pop()
        if id(value) in nodes:
            continue
        contents = None if skip(value) else contents_of(value)
        members = list(named(value, contents, path)) if contents else []
        if in_module and isinstance(value, types.FunctionType):
            parts = torch.nn.Module, torch.nn.Parameter, types.MethodType, types.FunctionType, functools.partial
            members += [(f"{path}.{name}", each) for name, each in closure_of(value).items() if isinstance(each, parts)]
        nodes[id(value)] = Node(path, value, contents, members)
        in_module = in_module or isinstance(value, torch.nn.Module)
        pending += [(where, member, in_module) for where, member in reversed(members)]
    return list(nodes.values())


def everything_in(
    root: object, path: str = "", skip: Callable[[Any], bool] = lambda value: False, *, within: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yield the tensors in `root` and whatever cannot be looked into, once for each place that holds them.

    What lies in plain containers comes first, under the paths that `leaves` gives. Within other objects, and
    everywhere with `within`, a long list of numbers is one value.
    """
    listed = [(path, root)] if within else list(leaves(root, path))
    yield from ((where, leaf) for where, leaf in listed if _is_end(leaf, skip))
    seen: set[int] = set()
    yield from _inside(listed, skip, seen)
    if not within:  # A container may have attributes beside its items.
        known = {id(leaf) for _, leaf in listed}
        rest = _inside([(path, root)], skip, seen)
        yield from ((where, each) for where, each in rest if isinstance(each, torch.Tensor) and id(each) not in known)


def _inside(roots: list[tuple[str, Any]], skip: Callable[[Any], bool], seen: set[int]) -> Iterator[tuple[str, Any]]:
    pending = roots[::-1]
    while pending:
        path, value = pending.pop()
        if id(value) in seen or not _has_members(value, skip):
            continue
        seen.add(id(value))
        contents = contents_of(value) or Contents()
        if len(contents.items) > _LONG and ATOMS.issuperset(map(type, contents.items)):
            yield path, tuple(contents.items)
            continue
        members = list(named(value, contents, path, atoms=True))
        yield from ((where, member) for where, member in members if _is_end(member, skip))
        pending += reversed(members)


def _is_end(value: object, skip: Callable[[Any], bool]) -> bool:
    return isinstance(value, torch.Tensor) or not _has_members(value, skip)


def _has_members(value: object, skip: Callable[[Any], bool]) -> bool:
    if type(value) in ATOMS or skip(value) or (is_array(value) and not isinstance(value, torch.Tensor)):
        return False
    is_plain_function = isinstance(value, types.FunctionType) and not hasattr(value, "__wrapped__")
    return not is_plain_function and contents_of(value) is not None


def is_array(value: object) -> bool:
    return any(hasattr(type(value), name) for name in ("__array__", "__array_interface__", "__dlpack__"))

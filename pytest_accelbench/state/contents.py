"""Read and overwrite what one object holds directly: its items, its attributes and its slots."""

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
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._compat.torch import is_wrapper_subclass
from .tensors import is_leaf

#: Plain values, which hold no other object.
ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
#: Types that are given their contents when they are constructed, so `fill` does not apply to them.
IMMUTABLE = (tuple, frozenset, types.MappingProxyType, types.MethodType, types.FunctionType, functools.partial)
_MUTABLE_CONTAINERS: tuple[Any, ...] = (collections.OrderedDict, dict, list, collections.deque, set)
# These are looked into whichever package defines the subclass.
_DATA_TYPES = (
    *_MUTABLE_CONTAINERS,
    *(tuple, frozenset, types.MappingProxyType, types.SimpleNamespace, argparse.Namespace),
    *(collections.UserDict, collections.UserList, collections.ChainMap, torch.nn.Module, torch.Tensor),
)
# Objects from these packages are infrastructure. They hold no inputs, and copying or restoring one would break it.
_INFRASTRUCTURE = re.compile(
    r"_pytest\.|pluggy\.|pytest_(?!accelbench\.suite)|triton\.|torch_xla\.|torch$|"
    r"torch\.(_|distributed\.|fx\.|jit\.|cuda\.|profiler\.)"
)


@dataclass(slots=True)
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


def contents_of(value: Any) -> Contents | None:
    """Return what `value` holds, or `None` if it is opaque: it cannot, or must not, be looked into."""
    kind: type = type(value)
    return _reader_for(kind)(value)


@functools.lru_cache(maxsize=1024)
def _reader_for(kind: type) -> Callable[[Any], Contents | None]:
    """Choose how to read objects of a type. It is cached, because a model has a dozen containers in each module."""
    base = _container_base(kind)
    if kind is types.MethodType:
        return lambda method: Contents(attributes={"__self__": method.__self__, "__func__": method.__func__})
    if issubclass(kind, functools.partial):
        return lambda call: Contents(attributes={"func": call.func, "args": call.args, "keywords": call.keywords})
    if kind is types.FunctionType:
        return lambda fn: Contents(attributes={"__wrapped__": fn.__wrapped__} if hasattr(fn, "__wrapped__") else {})
    if _is_opaque(kind):
        return lambda value: None
    if issubclass(kind, torch.Tensor):
        return _read_tensor
    if issubclass(kind, dict | types.MappingProxyType):
        mapping = base or kind
        return lambda value: Contents(list(mapping.keys(value)), list(mapping.values(value)), _attributes_of(value))
    if base or issubclass(kind, tuple | frozenset):
        return lambda value: Contents(None, list(value), _attributes_of(value))
    return _read_data_loader if issubclass(kind, DataLoader) else _read_instance


def _is_opaque(kind: type) -> bool:
    if issubclass(kind, type | types.ModuleType | enum.Enum | logging.Filterer | threading.Thread):
        return True
    if issubclass(kind, _DATA_TYPES):
        return False
    module = str(kind.__module__)
    in_standard_library = module.partition(".")[0] in sys.stdlib_module_names and not dataclasses.is_dataclass(kind)
    return in_standard_library or bool(_INFRASTRUCTURE.match(module))


def _read_tensor(tensor: torch.Tensor) -> Contents:
    # The attributes of a wrapper subclass, such as DTensor, are its implementation.
    attributes = {} if is_wrapper_subclass(tensor) else dict(vars(tensor))
    if is_leaf(tensor):
        attributes["grad"] = tensor.grad
    return Contents(None, [], attributes)


def _read_data_loader(loader: DataLoader[Any]) -> Contents | None:
    # Worker processes and pinning both need the dataset to stay on the host, so it must not be placed.
    return None if loader.num_workers or loader.pin_memory else _read_instance(loader)


def _read_instance(value: object) -> Contents | None:
    kind: type = type(value)
    return Contents(None, [], _attributes_of(value)) if _instance_dict(value) is not None or _slots(kind) else None


def _attributes_of(value: object) -> dict[str, Any]:
    kind: type = type(value)
    if kind in (dict, list, set, tuple):  # These have none, and looking would cost an exception each.
        return {}
    attributes = dict(_instance_dict(value) or {})
    for name, slot in _slots(kind).items():
        with suppress(AttributeError):  # The slot is empty.
            attributes[name] = slot.__get__(value)
    return attributes


def _instance_dict(value: object) -> dict[str, Any] | None:
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> dict[str, Any]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


@functools.lru_cache(maxsize=1024)
def _container_base(kind: type) -> Any:
    return next((base for base in _MUTABLE_CONTAINERS if issubclass(kind, base)), None)


def container_type(value: object) -> Any:
    """Return the built-in mutable container that `value` is an instance of, if any.

    Items are written through that type's methods, since a subclass may refuse writes or add side effects.
    """
    kind: type = type(value)
    return _container_base(kind)


def fill(target: Any, contents: Contents) -> None:
    """Make a mutable object hold exactly `contents`."""
    base, attributes = container_type(target), dict(contents.attributes)
    if isinstance(target, torch.Tensor):
        if "grad" in attributes:
            target.grad = attributes.pop("grad")
        if is_wrapper_subclass(target):  # `_read_tensor` left its attributes out.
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
    """Return the variables that a function has captured, by name."""
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not yet assigned.
            captured[name] = cell.cell_contents
    return captured

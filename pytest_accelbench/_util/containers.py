"""Walk nested arguments and outputs.

torch's pytree stops at dataclasses and at mappings such as Hugging Face's `BatchEncoding`, and needs torch.
"""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any

_SEQUENCES = (list, tuple, deque)


def _is_dataclass(value: object) -> bool:
    # A callable dataclass is a model or a function, not a bag of values.
    return dataclasses.is_dataclass(value) and not callable(value)


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, _SEQUENCES) or (isinstance(value, MutableSequence) and hasattr(value, "data")):
        return list(enumerate(value))
    if _is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return [(name, getattr(value, name)) for name in names if hasattr(value, name)]
    return None


def leaves(value: object, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield everything that is not a container, with a path such as `batch['ids'][0]`."""
    children = _children(value)
    if children is None:
        yield path, value
        return
    dotted = _is_dataclass(value) and not isinstance(value, Mapping)
    for key, child in children:
        yield from leaves(child, f"{path}.{key}" if dotted else f"{path}[{key!r}]")


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return `value` in new containers of the same types, with `function` applied to each leaf."""
    children = _children(value)
    if children is None:
        return function(value)
    mapped = {key: map_leaves(function, child) for key, child in children}
    if isinstance(value, MutableMapping | MutableSequence):
        rebuilt = copy.copy(value)
        for key, child in mapped.items():
            rebuilt[key] = child
        return rebuilt
    if all(mapped[key] is child for key, child in children):
        return value
    if isinstance(value, tuple):
        return type(value)(*mapped.values()) if hasattr(value, "_fields") else type(value)(mapped.values())
    if isinstance(value, Mapping):
        try:
            return type(value)(mapped)  # type: ignore[call-arg]
        except TypeError:
            return mapped
    rebuilt = copy.copy(value)
    for key, child in mapped.items():
        object.__setattr__(rebuilt, key, child)
    return rebuilt


def signature(value: object) -> str:
    """Describe inputs by shape, dtype and plain value, in the same words in any process or tree."""
    parts = [_describe(leaf) for _, leaf in leaves(value)]
    if len(parts) > 16:
        return f"{', '.join(parts[:8])}, ... ({len(parts)} values)"
    return ", ".join(parts)


def _describe(leaf: Any) -> str:
    if hasattr(leaf, "dtype") and isinstance(getattr(leaf, "shape", None), tuple):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    if isinstance(leaf, str) and "/" in leaf and len(leaf) < 1024:
        return "path"  # It differs between trees and between runs.
    if isinstance(leaf, str | bytes | bytearray | set | frozenset) and len(leaf) > 32:
        return f"{type(leaf).__name__}[{len(leaf)}]"
    if leaf is None or type(leaf) in (bool, float, str) or (type(leaf) is int and abs(leaf) < 2**64):
        return repr(leaf)
    return type(leaf).__name__

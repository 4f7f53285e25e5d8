"""A test's parameters as small, readable JSON."""

import hashlib
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from itertools import islice
from typing import Any

_MOST_ITEMS, _LONGEST_TEXT, _DEEPEST = 32, 200, 4


def brief(value: Any, depth: int = _DEEPEST) -> Any:
    """Return `value` itself where it is small and plain, and else a short description."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if value.bit_length() < 512 else f"int of {value.bit_length()} bits"
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str):
        return _shortened(value)
    if not isinstance(value, Mapping | list | tuple | set | frozenset):
        described = readable(value)
        return described if isinstance(described, str) else brief(described, depth)
    if not depth or _weight(value, depth) > 8 * _MOST_ITEMS or len(value) > _MOST_ITEMS:
        first = ", ".join(str(brief(each, 0)) for each in islice(value, 3)) if isinstance(value, list | tuple) else ""
        return f"{type(value).__name__} of {len(value)}" + (f": {first}, ..." if first and depth else "")
    if isinstance(value, Mapping):
        return {str(brief(key, 1)): brief(each, depth - 1) for key, each in value.items()}
    items = [brief(each, depth - 1) for each in value]
    return items if isinstance(value, list | tuple) else sorted(items, key=str)


def _weight(value: object, depth: int) -> int:
    if not (depth and isinstance(value, Mapping | list | tuple) and len(value) <= _MOST_ITEMS):
        return 1
    return sum(_weight(each, depth - 1) for each in (value.values() if isinstance(value, Mapping) else value))


def readable(value: Any) -> Any:
    """Stand in for what JSON has no form for, in the same words in any process."""
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    with suppress(Exception):  # It is the user's object.
        if hasattr(value, "dtype") and isinstance(value.shape, tuple):
            if not value.shape and isinstance(number := value.item(), bool | int | float):
                return brief(number)
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    with suppress(Exception):
        if isinstance(name := getattr(value, "__qualname__", None), str):
            return _shortened(value.__name__ if name.startswith("_") else name)
        text = str(value) if hasattr(value, "__fspath__") else repr(value)
        return _shortened(" ".join(re.sub(r" at 0x[0-9a-fA-F]+", "", text).split()))
    return type(value).__name__


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]  # Values that differ stay different.
    return f"{text[: _LONGEST_TEXT // 2]}... ({len(text)} characters, {digest})"

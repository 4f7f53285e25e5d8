"""Describe a call's inputs as text that is the same in any process or checkout. This module needs no torch."""

import argparse
import enum
import functools
import hashlib
import inspect
import itertools
import numbers
import os
import traceback
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .containers import leaves

_MAX_LEAVES = 64
_SIZED = (list, tuple, dict)


class Argument(NamedTuple):
    """One input, as the gate compares it between its two sides."""

    #: Its type, with its shape or length.
    kind: str
    #: Its value, where that is plain data.
    value: str = ""
    #: It describes a module's parameters, whose shapes the code under test may have chosen.
    of_module: bool = False
    #: The name of the top-level argument that holds it.
    name: str = ""
    #: The call reaches it without being passed it, so it may be an input or part of the code under test.
    is_captured: bool = False

    def __str__(self) -> str:
        return self.value or self.kind


def signature(value: object) -> str:
    """Describe inputs briefly, for a reader: by shape, dtype and plain value."""
    parts = [_brief(leaf) for _, leaf in leaves(value)]
    if len(parts) > 16:
        return f"{', '.join(parts[:8])}, ... ({len(parts)} values)"
    return ", ".join(parts)


def _brief(leaf: Any) -> str:
    if hasattr(leaf, "dtype") and isinstance(getattr(leaf, "shape", None), tuple):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    if isinstance(leaf, str) and "/" in leaf and len(leaf) < 1024:
        return "path"  # A path differs between checkouts and between runs.
    if isinstance(leaf, str | bytes | bytearray | set | frozenset) and len(leaf) > 32:
        return f"{type(leaf).__name__}[{len(leaf)}]"
    if leaf is None or type(leaf) in (bool, float, str) or (type(leaf) is int and abs(leaf) < 2**64):
        return repr(leaf)
    return type(leaf).__name__


def arguments(fn: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Argument]:
    """Describe every input by its path, such as `args[0]` or `mask`, for two sides to be compared."""
    if isinstance(fn, functools.partial):
        return arguments(fn.func, (*fn.args, *args), {**fn.keywords, **kwargs})
    named = {**{f"args[{position}]": each for position, each in enumerate(args)}, **kwargs}
    found = {}
    owner = fn.__self__ if inspect.ismethod(fn) else fn
    if _is_module(owner):
        found["the module"] = _argument(owner)._replace(name="the module")
    for name, value in named.items():
        parts = dict(_parts(value, name))
        if len(parts) > _MAX_LEAVES:
            in_order = [parts[path] for path in sorted(parts)]
            kind = f"{len(parts)} values ({_digest(sorted(each.kind for each in in_order))})"
            parts = {name: Argument(kind, f"{len(parts)} values ({_digest([*sorted(parts), *in_order])})")}
        found |= {path: each._replace(name=name) for path, each in parts.items()}
    captured = _captured_by(fn)
    for name, value in {**named, **captured, "self": owner}.items():
        if name in captured and not (callable(value) and not _is_module(value)):
            found[f"the captured {name}"] = _outline(value)._replace(is_captured=True)
        for field, each in _fields(value).items():
            found[f"{name}.{field}"] = Argument("a field", str(_outline(each)), is_captured=True)
    return found


def _captured_by(fn: object) -> dict[str, object]:
    """Return the closure, defaults and globals of a function of the test's own, and a lambda's literal numbers."""
    if not (isinstance(fn, types.FunctionType) and _is_of_the_test(fn.__code__.co_filename)):
        return {}
    code = fn.__code__
    found = {name: fn.__globals__[name] for name in code.co_names if name in fn.__globals__}
    found |= dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(fn.__defaults__ or ()), strict=False))
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not yet assigned.
            found[name] = cell.cell_contents
    if code.co_name == "<lambda>":
        found["literals"] = repr([each for each in code.co_consts if isinstance(each, numbers.Real | tuple)])
    return {name: value for name, value in found.items() if not isinstance(value, types.ModuleType)}


def _is_of_the_test(file: str) -> bool:
    """Tell whether a file is running now, as the test's is, or holds fixtures."""
    running = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return os.path.basename(file) == "conftest.py" or file in running


def _fields(value: object) -> dict[str, object]:
    """Return the numbers, arrays and containers that an object holds directly."""
    if isinstance(value, type | types.FunctionType | types.ModuleType | enum.Enum):
        return {}
    try:
        held = object.__getattribute__(value, "__dict__")  # Not getattr, which a proxy may answer by computing.
    except AttributeError:
        return {}
    return {
        name: each
        for name, each in held.items()
        if isinstance(each, (numbers.Real, *_SIZED)) or (hasattr(type(each), "dtype") and hasattr(type(each), "shape"))
    }


def _outline(value: object, depth: int = 2) -> Argument:
    """Describe a value cheaply. Unlike an argument, it may be huge, or hold itself."""
    if not isinstance(value, _SIZED):
        described = _argument(value)
        # Only a size is sure to be an input, so the type of anything else is part of its value.
        return described if described.of_module or described.kind.endswith("]") else Argument("a value", str(described))
    items = itertools.islice(value.values() if isinstance(value, dict) else value, 8 if depth else 0)
    inner, size = [_outline(each, depth - 1) for each in items], f"{len(value)} values"
    return Argument(f"{size} ({_digest(each.kind for each in inner)})", f"{size} ({_digest(inner)})")


def _parts(value: object, name: str) -> Iterator[tuple[str, Argument]]:
    """Describe an argument's leaves. A namespace, such as a parsed configuration, is read like a dict."""
    for path, leaf in leaves(value, name):
        if isinstance(leaf, argparse.Namespace | types.SimpleNamespace):
            yield from ((inner, _argument(each)) for inner, each in leaves(vars(leaf), path))
        else:
            yield path, _argument(leaf)


def _is_module(value: object) -> bool:
    return any(
        (kind.__module__, kind.__name__) == ("torch.nn.modules.module", "Module") for kind in type(value).__mro__
    )


def _argument(leaf: Any) -> Argument:
    if _is_module(leaf):
        tensors = [each for each in (*leaf.parameters(), *leaf.buffers()) if "Uninitialized" not in type(each).__name__]
        shapes = sorted(map(_brief, tensors))
        shown = ", ".join(shapes) if len(shapes) <= 4 else f"{len(shapes)} tensors ({_digest(shapes)})"
        return Argument(f"a module of {shown or 'no tensors'}", of_module=True)
    if isinstance(leaf, enum.Enum):
        return Argument("enum", str(leaf.name))
    if isinstance(leaf, numbers.Real) and not isinstance(leaf, bool):
        try:
            return Argument("number", repr(float(leaf)).removesuffix(".0"))
        except OverflowError:
            return Argument("a huge number")
    if isinstance(leaf, str):
        is_abridged = len(leaf) > 32 and "/" not in leaf
        return Argument("text", f"{_brief(leaf)} ({_digest([leaf])})" if is_abridged else _brief(leaf))
    if isinstance(leaf, bool) or type(leaf).__name__ in ("dtype", "range", "slice"):
        return Argument(type(leaf).__name__, repr(leaf))
    if isinstance(leaf, bytes | bytearray | set | frozenset):
        return Argument(f"{type(leaf).__name__}[{len(leaf)}]")
    return Argument(_brief(leaf))


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:6]

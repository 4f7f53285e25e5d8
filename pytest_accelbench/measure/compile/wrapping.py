"""Wrap a function so that Dynamo compiles all of it, and apart from those that it is compared with."""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._compat.dynamo import broke_since_reset
from .compiler import Compiler

__tracebackhide__ = True


class Wrapped(NamedTuple):
    compiled: Callable[..., Any]
    #: Dynamo counts its first graph break in our wrapper too.
    breaks_twice: bool = False


def wrap(fn: Callable[..., Any], compiler: Compiler, key: str) -> Wrapped:
    """`key` names `fn` in a comparison, and is empty outside one."""
    if compiler.is_eager:
        return Wrapped(fn)
    whole = _run_to_its_end(fn) if inspect.isgeneratorfunction(fn) else fn
    if not key:
        return Wrapped(compiler(whole))
    # At a graph break the functions within are compiled on their own, and would be found compiled already.
    return Wrapped(compiler(_apart(whole, key), apart=broke_since_reset()), _is_compiled_directly(whole))


def _run_to_its_end(generator_function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo skips a generator's own frame, but can follow one from the function that uses it up."""
    return lambda *args, **kwargs: list(generator_function(*args, **kwargs))


def _is_compiled_directly(fn: Callable[..., Any]) -> bool:
    """Tell whether `torch.compile` starts in `fn`'s own code. Around torch's, or an object, it puts a wrapper."""
    function = fn.forward if isinstance(fn, torch.nn.Module) else fn
    function = function.__func__ if inspect.ismethod(function) else function
    return inspect.isfunction(function) and not str(function.__globals__.get("__name__")).startswith("torch.")


def _apart(fn: Callable[..., Any], key: str) -> Callable[..., Any]:
    """Give `fn` a cache of its own. Dynamo's is per code object, which compared implementations may share."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=re.sub(r"\W", "_", f"call_{key}"))
    return call

"""How a case is compiled: a value of the `compile` axis, with the test's options for `torch.compile`."""

import difflib
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..._compat import inductor
from ..._compat.dynamo import backend_apart, broke_since_reset
from ..._util.saving import brief
from ...errors import BadValue
from ...results import INDUCTOR_MODES

__tracebackhide__ = True

# The axis chooses the backend, and whether to compile at all.
_NOT_OPTIONS = ("model", "backend", "disable")


@dataclass(frozen=True)
class Compiler:
    """Applies `torch.compile` with a case's backend and options, and checks those options beforehand."""

    #: `eager`, a Dynamo backend or a mode of Inductor.
    name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    #: Start from empty caches.
    cold: bool = False

    @property
    def is_eager(self) -> bool:
        return self.name == "eager"

    @property
    def backend(self) -> str:
        return "inductor" if self.name in INDUCTOR_MODES else self.name

    @property
    def records_cuda_graphs(self) -> bool:
        return self.backend == "inductor" and bool(self._keywords().get("options", {}).get("triton.cudagraphs"))

    def __call__(self, fn: Callable[..., Any], *, apart: bool = False) -> Callable[..., Any]:
        """Compile `fn`. With `apart`, Dynamo reuses the compiled code for no other function."""
        backend = backend_apart(self.backend, self.options.get("dynamic")) if apart else self.backend
        compiled: Callable[..., Any] = torch.compile(fn, backend=backend, **self._keywords())
        return compiled

    def _keywords(self) -> dict[str, Any]:
        keywords = dict(self.options)
        options = dict(keywords.pop("options", None) or {})  # torch.compile takes entries out of it.
        if self.backend == "inductor":  # It refuses a mode beside options, though a mode is only a set of them.
            mode = keywords.pop("mode", None) or (self.name if self.name in INDUCTOR_MODES else "default")
            options = inductor.options_of_mode(mode) | options
        return {**keywords, "options": options} if options else keywords

    def settings(self) -> dict[str, object]:
        """Return what is saved with the row, beyond the name."""
        options = None if self.is_eager else brief(dict(self.options))
        settings = {"compile_options": options, "compile_cache": self.cold and "cold"}
        return {name: value for name, value in settings.items() if value}

    def check(self) -> None:
        """Raise `BadValue` for options that `torch.compile` would refuse, or would take for something else."""
        known = [name for name in inspect.signature(torch.compile).parameters if name not in _NOT_OPTIONS]
        if unknown := [name for name in self.options if name not in known]:
            hint = ". The backend is chosen by compile=" if set(unknown) & set(_NOT_OPTIONS) else ""
            raise BadValue(f"{', '.join(map(repr, unknown))} is not valid; choose from {', '.join(known)}{hint}")
        for name in ("fullgraph", "dynamic"):
            if not isinstance(self.options.get(name), bool | None):
                raise BadValue(f"{name} is {self.options[name]!r}; choose from True, False")
        if not isinstance(self.options.get("options"), Mapping | None):
            raise BadValue("options takes a dict of the backend's settings, such as {'epilogue_fusion': False}")
        if self.backend == "inductor":
            self._check_for_inductor()

    def _check_for_inductor(self) -> None:
        mode, modes = self.options.get("mode"), ("default", *INDUCTOR_MODES)
        if mode and self.name in INDUCTOR_MODES:
            raise BadValue(f"it has a mode, and so has compile={self.name!r}; leave one out")
        if mode and mode not in modes:
            raise BadValue(f"{mode!r} is not a mode; choose from {', '.join(modes)}")
        for name in self.options.get("options") or ():
            if str(name).replace("-", "_") not in (known := inductor.option_names()):
                nearest = ", ".join(difflib.get_close_matches(str(name), known, n=5, cutoff=0))
                raise BadValue(
                    f"{name!r} is not an option of Inductor. The nearest are {nearest}; "
                    "torch._inductor.list_options() has them all"
                )


class Wrapped(NamedTuple):
    compiled: Callable[..., Any]
    #: Dynamo counts the function's first graph break once more, in our wrapper.
    counts_break_twice: bool = False


def wrap(fn: Callable[..., Any], compiler: Compiler, key: str) -> Wrapped:
    """Compile all of `fn`, separately from the functions that it is compared with. A lone function has no `key`."""
    if compiler.is_eager:
        return Wrapped(fn)
    whole = _run_to_its_end(fn) if inspect.isgeneratorfunction(fn) else fn
    if not key:
        return Wrapped(compiler(whole))
    # After a graph break Dynamo compiles inner functions separately, and would reuse another implementation's.
    return Wrapped(compiler(_apart(whole, key), apart=broke_since_reset()), _is_compiled_directly(whole))


def _run_to_its_end(generator_function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo skips a generator's own frame, but traces it from a function that consumes it."""
    return lambda *args, **kwargs: list(generator_function(*args, **kwargs))


def _is_compiled_directly(fn: Callable[..., Any]) -> bool:
    """Tell whether `torch.compile` starts in `fn`'s own code. It wraps torch's functions, and objects."""
    function = fn.forward if isinstance(fn, torch.nn.Module) else fn
    function = function.__func__ if inspect.ismethod(function) else function
    return inspect.isfunction(function) and not str(function.__globals__.get("__name__")).startswith("torch.")


def _apart(fn: Callable[..., Any], key: str) -> Callable[..., Any]:
    """Give `fn` a cache of its own. Dynamo's is per code object, which compared implementations may share."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=re.sub(r"\W", "_", f"call_{key}"))
    return call

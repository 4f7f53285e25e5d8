"""Every private name of Dynamo that the plugin uses, and what differs between its versions.

tests/test_private_names.py watches the names.
"""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from .._util import patching

#: The groups of `dynamo_counters` that count graphs, and breaks in them.
GROUPS = ("stats", "graph_break", "unimplemented", "branches")
# An older Dynamo, such as torch 2.10's, does not count the break at an `if` on a tensor. We do, in the last group.
_BRANCH = "Data-dependent branching"
_branches: Counter[str] = Counter()
_seen_breaks: dict[int, object] = {}


def _dynamo() -> Any:
    """Return Dynamo if something has imported it. Importing it takes over a second."""
    return sys.modules.get("torch._dynamo")


def uses_dynamo() -> bool:
    return _dynamo() is not None


def import_dynamo() -> None:
    import torch._dynamo  # noqa: F401


def reset_dynamo() -> None:
    if _dynamo():
        torch.compiler.reset()
        _seen_breaks.clear()
        _counted_at_reset.clear()
        _counted_at_reset.update(_counted())


# Dynamo's own counters outlive a reset.
_counted_at_reset: Counter[tuple[str, str]] = Counter()


def _counted() -> Counter[tuple[str, str]]:
    counters = dynamo_counters()
    return Counter({(group, name): n for group in GROUPS for name, n in counters.get(group, Counter()).items()})


def broke_since_reset() -> bool:
    """Tell whether some of the code that Dynamo now holds had a graph break, or was given up on."""
    return has_compiled() and any(group != "stats" for group, _ in _counted() - _counted_at_reset)


@contextmanager
def compiled_anew() -> Iterator[None]:
    """Have compiled functions compile again, with the dynamic shapes that their earlier calls have taught Dynamo.

    Afterwards, Dynamo's counters do not show what was only repeated.
    """
    if not has_compiled() or not compiles_on_demand():
        yield
        return
    frames = _dynamo().convert_frame

    def functions() -> set[object]:
        codes = filter(None, (each() for each in frames.input_codes.seen))
        return {(code.co_filename, code.co_firstlineno) for code in codes}

    known, start = functions(), _counted()
    with patching.attribute(_dynamo().pgo, "_CODE_STATE", None), patching.attribute(frames, "FRAME_COUNTER", 0):
        torch.compiler.reset()
    try:
        yield
    finally:
        if functions() <= known:
            for (group, name), repeated in ((_counted() - start) & (start - _counted_at_reset)).items():
                dynamo_counters()[group][name] -= repeated


def compiles_on_demand() -> bool:
    """Tell whether Dynamo compiles what it has no code for, which `torch.compiler.set_stance` can forbid."""
    return not _dynamo() or bool(_dynamo().eval_frame._stance.stance == "default")


def has_compiled() -> bool:
    """Tell whether Dynamo has looked at any function since it was last reset."""
    return bool(_dynamo() and _dynamo().convert_frame.FRAME_COUNTER)


#: Is given the function that `torch.compile` wrapped, and the name of its backend.
EntryListener = Callable[[Any, str], None]
_entry_listeners: list[EntryListener] = []


@contextmanager
def compiled_calls_seen(listener: EntryListener) -> Iterator[None]:
    """Call `listener` whenever a result of `torch.compile` is called. It sees nothing unless Dynamo is imported."""
    with ExitStack() as stack:
        if _dynamo() and not hasattr(_dynamo().eval_frame._callback_from_stance, "unwatched"):
            frames = _dynamo().eval_frame
            stack.enter_context(patching.attribute(frames, "_callback_from_stance", _watched(frames)))
        _entry_listeners.append(listener)
        stack.callback(_entry_listeners.remove, listener)
        yield


def compiled_calls_unseen() -> AbstractContextManager[None]:
    """Take the listeners out of the way of timed work."""
    original = _dynamo() and getattr(_dynamo().eval_frame._callback_from_stance, "unwatched", None)
    return patching.attribute(_dynamo().eval_frame, "_callback_from_stance", original) if original else nullcontext()


def _watched(frames: Any) -> Callable[[Any], Any]:
    original = frames._callback_from_stance  # Every compiled function's wrapper calls it on the way in.

    def watched(callback: Any) -> Any:
        chosen, function = original(callback), sys._getframe(1).f_locals.get("fn")
        if callback and function is not None and chosen is not None:
            for listener in _entry_listeners:
                listener(function, _backend_name(callback))
        return chosen

    vars(watched)["unwatched"] = original
    return watched


def _backend_name(backend: Any) -> str:
    while inner := vars(backend).get("_torchdynamo_orig_backend") or vars(backend).get("_torchdynamo_orig_callable"):
        backend = inner
        if not hasattr(backend, "__dict__"):
            break
    return str(getattr(backend, "compiler_name", None) or getattr(backend, "__name__", type(backend).__name__))


def adopt_compiled_wrapper(copy: Any, original: Any) -> None:
    """Have Dynamo know the copy of a function that `torch.compile` returned for one of its own."""
    if getattr(original, "_torchdynamo_wrapper_id", None) == id(original):
        copy._torchdynamo_wrapper_id = id(copy)


def is_dynamo_mark(attribute: str) -> bool:
    """Tell whether an attribute is one that Dynamo sets on the tensors and modules that it traces."""
    return attribute.startswith("_dynamo_")


def compiled_code_of(function: Any) -> Any:
    """Return the code of the user's that a listener's function stands for, or else the function's type."""
    function = inspect.unwrap(function)
    owner = getattr(function, "__self__", function)
    if isinstance(owner, torch.nn.Module) and getattr(function, "__name__", "_call_impl").endswith("_call_impl"):
        function = inspect.unwrap(owner.forward)
    return getattr(function, "__code__", type(function))


def backend_apart(name: str, dynamic: bool | None = None) -> Callable[..., Any]:
    """Return a backend that compiles as the named one does, and whose code Dynamo gives to no other caller."""

    def backend(graph: Any, inputs: Any, **settings: Any) -> Any:
        if name == "inductor" and settings:  # Only torch.compile's own wrapper knows how to hand them over.
            return torch._TorchCompileInductorWrapper(None, settings["options"], dynamic)(graph, inputs)
        return _dynamo().lookup_backend(name)(graph, inputs, **settings)

    backend.__name__ = name
    return backend


def eager_random_numbers() -> AbstractContextManager[None]:
    """Have Inductor draw the random numbers that eager mode draws."""
    import torch._inductor.config as inductor

    return patching.attribute(inductor, "fallback_random", True)


def force_eager() -> AbstractContextManager[Any]:
    """Bypass compiled code. Dynamo gives up for good on a frame that it meets under a dispatch mode."""
    return torch.compiler.set_stance("force_eager") if _dynamo() else nullcontext()


def dynamo_counters() -> Mapping[str, Counter[str]]:
    if not _dynamo():
        return {}
    counters = _dynamo().utils.counters
    for entry in _dynamo().utils.graph_break_reasons:
        if id(entry) not in _seen_breaks:
            _seen_breaks[id(entry)] = entry
            counted = (*counters.get("graph_break", ()), *counters.get("unimplemented", ()))
            is_counted = any(reason.startswith(_BRANCH) for reason in counted)
            if entry.reason.startswith("generic_jump") and not is_counted:
                _branches[_BRANCH] += 1
    return {**counters, "branches": _branches}


def dynamo_compilations() -> list[Any]:
    """Return Dynamo's records of its latest compiles."""
    return _dynamo().utils.get_compilation_metrics() if _dynamo() else []


def recompile_reason(record: Any) -> str | None:
    """Return why one of those compiles was not its function's first."""
    if hasattr(record, "recompile_reason"):
        reason: str | None = record.recompile_reason
        return reason
    # torch 2.6 keeps the reasons by code object, one for each entry that the function's cache had.
    place = record.co_filename, record.co_firstlineno
    failures = _dynamo().utils.guard_failures.items()
    reasons = [each for code, some in failures if (code.co_filename, code.co_firstlineno) == place for each in some]
    return str(reasons[-1]) if record.cache_size and reasons else None

"""Every private name of torch that the plugin uses, and what differs between its versions.

tests/test_private_names.py watches the names.
"""

import inspect
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from operator import attrgetter
from typing import Any

import torch
import torch._functorch.config
from torch.utils._python_dispatch import TorchDispatchMode

from .._util import patching
from .versions import torch_problem

if _problem := torch_problem():  # A test module has imported from us before the run could be refused.
    raise ImportError(_problem)

import torch.compiler.config
import torch.utils.deterministic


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
        _counted_at_reset.clear()
        _counted_at_reset.update(_counted())


# Dynamo's own counters outlive a reset.
_counted_at_reset: Counter[tuple[str, str]] = Counter()


def _counted() -> Counter[tuple[str, str]]:
    counters = dynamo_counters()
    groups = ("stats", "graph_break", "unimplemented")
    return Counter({(group, name): n for group in groups for name, n in counters.get(group, Counter()).items()})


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


def compiled_code_of(function: Any) -> Any:
    """Return the code of the user's that a listener's function stands for, or else the function's type."""
    function = inspect.unwrap(function)
    owner = getattr(function, "__self__", function)
    if isinstance(owner, torch.nn.Module) and getattr(function, "__name__", "_call_impl").endswith("_call_impl"):
        function = inspect.unwrap(owner.forward)
    return getattr(function, "__code__", type(function))


def eager_random_numbers() -> AbstractContextManager[None]:
    """Have Inductor draw the random numbers that eager mode draws."""
    import torch._inductor.config as inductor

    return patching.attribute(inductor, "fallback_random", True)


def force_eager() -> AbstractContextManager[Any]:
    """Bypass compiled code. Dynamo gives up for good on a frame that it meets under a dispatch mode."""
    return torch.compiler.set_stance("force_eager") if _dynamo() else nullcontext()


def dynamo_counters() -> Mapping[str, Counter[str]]:
    return _dynamo().utils.counters if _dynamo() else {}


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


@contextmanager
def without_donated_buffers() -> Iterator[None]:
    """Turn `donated_buffer` off. Inductor's cache key ignores it, so the tag keeps the kernels apart."""
    config: Any = torch.compiler.config
    with (
        patching.attribute(torch._functorch.config, "donated_buffer", False),
        patching.attribute(config, "cache_key_tag", f"{config.cache_key_tag}+accelbench-no-donation"),
    ):
        yield


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    import torch._inductor.config as inductor

    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    with ExitStack() as stack:
        if hasattr(inductor, "deterministic"):  # The switch below overwrites it.
            stack.enter_context(patching.attribute(inductor, "deterministic", True))
        stack.callback(torch.use_deterministic_algorithms, enabled, warn_only=warn_only)
        torch.use_deterministic_algorithms(True)
        yield


@contextmanager
def new_memory_poisoned() -> Iterator[None]:
    """Have `torch.empty` and its kin give NaN, or an integer's largest value, in C++ extensions too.

    torch does that only along with its deterministic algorithms, on which Dynamo's guards depend.
    """
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    with patching.attribute(torch.utils.deterministic, "fill_uninitialized_memory", True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?is).*deterministic")
        torch._C._set_deterministic_algorithms(True, warn_only=warn_only or not enabled)  # The public one is slow.
        try:
            yield
        finally:
            torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)


# Flags that change a product's arithmetic, with their defaults. Which of them exist depends on torch's version.
_MATMUL_FLAGS = {
    "cuda.matmul.allow_tf32": (False,),
    "cuda.matmul.allow_bf16_reduced_precision_reduction": (True,),
    "cuda.matmul.allow_fp16_reduced_precision_reduction": (True,),
    "cuda.matmul.allow_fp16_accumulation": (False,),
    "cuda.matmul.fp32_precision": ("none", "ieee"),
    "mkldnn.matmul.fp32_precision": ("none", "ieee"),
    "mkldnn.conv.fp32_precision": ("none", "ieee"),
    "mkldnn.rnn.fp32_precision": ("none", "ieee"),
}


def unusual_matmul_flags() -> dict[str, object]:
    """Return the flags of that kind which are not at their defaults."""
    found: dict[str, object] = {}
    with suppress(RuntimeError):  # The older switches cannot be read once only the newer have been set.
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            found["float32_matmul_precision"] = precision
    for path, defaults in _MATMUL_FLAGS.items():
        with suppress(AttributeError, RuntimeError):
            if (value := attrgetter(path)(torch.backends)) not in defaults:
                found[path] = value
    return found


def accelerator_type() -> str | None:
    """Return the type of device that `torch.accelerator` drives, if there is one."""
    try:
        current = torch.accelerator.current_accelerator()
    except RuntimeError:  # As torch 2.6 says that there is none.
        return None
    return None if current is None else current.type


@contextmanager
def fp32_precisions_restored(*paths: str) -> Iterator[None]:
    """Put back the `fp32_precision` of these members of `torch.backends`. They have one from torch 2.9."""
    with ExitStack() as stack:
        for path in paths:
            with suppress(AttributeError):
                owner = attrgetter(path)(torch.backends)
                stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        yield


def distribute_without_sending(values: torch.Tensor, mesh: Any, placements: Sequence[Any]) -> torch.Tensor:
    """Make a DTensor of values that every rank has. torch 2.6 cannot tell `distribute_tensor` to send nothing."""
    from torch.distributed.tensor import DTensor

    whole = DTensor.from_local(values, mesh, run_check=False)
    return whole.redistribute(mesh, placements)


def private_use_name() -> str:
    return torch._C._get_privateuse1_backend_name()


def version_of(tensor: torch.Tensor) -> int | None:
    """Return the count of in-place changes, which inference tensors do not keep."""
    return None if tensor.is_inference() else tensor._version


#: The attributes in which a module keeps what it shows as attributes of its own.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def apply_to_state(module: torch.nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replace each parameter's and buffer's data, as `Module.to` does."""
    module._apply(function)


def is_fully_sharded(value: object) -> bool:
    return isinstance(value, torch.nn.Module) and any(
        base.__module__.startswith(("torch.distributed.fsdp", "torch.distributed._composable"))
        for base in type(value).__mro__
    )


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor's class runs its operators itself, as DTensor and jagged tensors do."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """Return the tensors that such a subclass wraps, if it says which."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return {name: inner for name in names if isinstance(inner := getattr(tensor, name), torch.Tensor)}


def rewrapped(tensor: Any, inner: dict[str, torch.Tensor]) -> torch.Tensor:
    names, context = tensor.__tensor_flatten__()
    parts = {name: inner.get(name, getattr(tensor, name)) for name in names}
    wrapper: torch.Tensor = type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
    return wrapper


def plain_view(tensor: torch.Tensor) -> torch.Tensor:
    """Detach a tensor without asking its class."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def with_class_of(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    return data if type(data) is type(original) else torch.Tensor._make_subclass(type(original), data)


def copy_hooks(original: torch.Tensor, tensor: torch.Tensor) -> None:
    for hook in (original._backward_hooks or {}).values():
        tensor.register_hook(hook)
    for hook in (original._post_accumulate_grad_hooks or {}).values():
        tensor.register_post_accumulate_grad_hook(hook)


def stored_values(sparse: torch.Tensor) -> torch.Tensor:
    """Return a view of the values that a sparse tensor stores, coalesced or not."""
    return sparse.detach()._values() if sparse.layout == torch.sparse_coo else sparse.detach().values()


def finish_collective(tensor: torch.Tensor) -> None:
    """Wait for a functional collective whose result nothing has read yet."""
    functional = sys.modules.get("torch.distributed._functional_collectives")
    local = getattr(tensor, "_local_tensor", tensor)
    if functional and isinstance(local, functional.AsyncCollectiveTensor):
        local.wait()


def packet_of(operator: Any) -> Any:
    """Return `aten.mm` for `aten.mm.default`."""
    return getattr(operator, "_overloadpacket", operator)


class OperatorSpy(TorchDispatchMode):
    """Call `seen(operator, args, kwargs, result)` after each operator. Use it under `force_eager`."""

    supports_higher_order_operators = True

    def __init__(self, seen: Callable[[Any, Any, Any, Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seen = seen

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and hasattr(operator, "decompose"):
            with self:  # Without autograd, composites such as `linear` arrive whole.
                result = operator.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = operator(*args, **kwargs)
        self._seen(operator, args, kwargs, result)
        return result


def _wrapped(value: Any) -> Any:
    dtype = {float: torch.float64, complex: torch.complex128}.get(type(value))
    return torch.tensor(value, dtype=dtype, device="cpu") if isinstance(value, int | float | complex) else value


@contextmanager
def tapped(namespace: str, name: str, seen: Callable[..., None]) -> Iterator[None]:
    """Call `seen` with an operator's arguments whenever it runs: on any thread, compiled code included.

    A dispatch mode would do neither. `BackendSelect` is the last key before the device's own kernel.
    """
    operator = getattr(getattr(torch.ops, namespace), name).default
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    tensors = {at for at, each in enumerate(operator._schema.arguments) if str(each.type) == "Tensor"}

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        seen(*args, **kwargs)
        # A number that torch had wrapped in a tensor, as for `x * 2`, arrives unwrapped.
        rewrapped = [_wrapped(arg) if at in tensors else arg for at, arg in enumerate(args)]
        return operator.redispatch(keys & below, *rewrapped, **kwargs)

    library = torch.library.Library(namespace, "IMPL")
    library.impl(name, kernel, "BackendSelect", with_keyset=True)
    try:
        yield
    finally:
        library._destroy()

"""Every private name of torch that the plugin uses, and what differs between its versions.

tests/test_private_names.py watches the names.
"""

import sys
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


def _dynamo() -> Any:
    """Return Dynamo if something has imported it. Importing it takes over a second."""
    return sys.modules.get("torch._dynamo")


def reset_dynamo() -> None:
    if _dynamo():
        torch.compiler.reset()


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

"""The flags that make each device repeat itself."""

import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from .._compat.torch import deterministic_algorithms
from .._util import patching
from ..errors import AccelError

_FLAGS: dict[str, dict[str, object]] = {
    "cpu": {"torch.backends.mkldnn.deterministic": True},
    "cuda": {
        "torch.backends.cudnn.deterministic": True,
        "torch.backends.cudnn.benchmark": False,
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    },
    "xpu": {"torch.backends.mkldnn.deterministic": True},
}
# Up to torch 2.9, the process's first matmul reads it for good.
_READ_ONCE = ("CUBLAS_WORKSPACE_CONFIG",)


def register_deterministic_backend(device_type: str, flags: Mapping[str, object]) -> None:
    """Add flags for deterministic cases on a device type.

    A dotted name is an attribute, such as `torch.npu.flag`; any other is an environment variable.
    """
    _FLAGS.setdefault(device_type, {}).update(flags)


def early_variables(device_type: str) -> dict[str, str]:
    """Return the variables that a run with a deterministic case has to set before its first test."""
    return {name: str(value) for name, value in _FLAGS.get(device_type, {}).items() if name in _READ_ONCE}


@contextmanager
def deterministic(device_type: str) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(deterministic_algorithms())
        for name, value in _FLAGS.get(device_type, {}).items():
            owner, _, attribute = name.rpartition(".")
            if not owner:
                stack.enter_context(patching.environment({name: str(value)}))
                continue
            try:
                stack.enter_context(patching.attribute(pkgutil.resolve_name(owner), attribute, value))
            except (ImportError, AttributeError, ValueError) as error:
                raise AccelError(
                    f"The deterministic flag {name} for {device_type} cannot be set ({error}). "
                    "Correct it in register_deterministic_backend()."
                ) from None
        yield

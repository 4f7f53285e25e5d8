"""A precision: what is cast, and what runs under autocast."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

import torch
from typing_extensions import Self

from ..backends.base import Backend
from .placing import Placer

T = TypeVar("T")

_CASTS = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
_AUTOCASTS = {"amp_bf16": torch.bfloat16, "amp_fp16": torch.float16}


def resolve(name: str, mode: str, backend: Backend) -> str:
    """Return what `auto` and `amp` mean on a device."""
    if name == "auto":
        forward, backward = backend.auto_precision
        name = forward if mode == "fwd" else backward
    if name == "amp":
        return "amp_bf16" if backend.autocast_dtype() == torch.bfloat16 else "amp_fp16"
    return name


class Precision:
    """`with precision:` turns on its autocast and its matmul flags."""

    def __init__(self, name: str, backend: Backend) -> None:
        self.name = name
        #: The dtype that it computes in. For `keep`, torch's default.
        self.dtype = _CASTS.get(name) or _AUTOCASTS.get(name) or torch.get_default_dtype()
        #: The dtype that modules and inputs are cast to, if any.
        self.cast_dtype = _CASTS.get(name)
        self.autocasts = name in _AUTOCASTS
        self._backend = backend
        self._entered: list[ExitStack] = []

    def cast(self, value: T) -> T:
        """Return a module, tensor or container with its floating tensors cast. `value` is left as it is."""
        return Placer(None, self.cast_dtype)(value)

    def autocast(self) -> AbstractContextManager[Any]:
        return self._backend.autocast(self.dtype) if self.autocasts else nullcontext()

    def matmul_flags(self) -> AbstractContextManager[Any]:
        if self.name in ("fp32", "tf32"):
            return self._backend.float32_matmuls(tf32=self.name == "tf32")
        return nullcontext()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self.matmul_flags())
            stack.enter_context(self.autocast())
            self._entered.append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.pop().close()

    def __repr__(self) -> str:
        return f"Precision({self.name!r})"

"""Supply the autocast rule for attention, which torch_xla lacks and the CPU and CUDA have."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_ACTIVE = ContextVar("xla_attention_autocast", default=False)


@contextmanager
def xla_attention_autocast() -> Iterator[None]:
    """Cast a query, key and value of mixed dtypes, which would raise an error. Others are left as they are.

    A rotary embedding in float32 gives such a mix in most decoders.
    """
    if _ACTIVE.get():  # The test has entered its `precision` around the measurement.
        yield
        return
    attention = torch.ops.aten.scaled_dot_product_attention.default

    def kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not query.dtype == key.dtype == value.dtype:
            query, key, value = (each.to(torch.get_autocast_dtype("xla")) for each in (query, key, value))
        return attention.decompose(query, key, value, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    library.impl(attention, kernel, "AutocastXLA")
    token = _ACTIVE.set(True)
    try:
        yield
    finally:
        _ACTIVE.reset(token)
        del library  # This removes the kernel.

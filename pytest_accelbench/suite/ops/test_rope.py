from typing import Any

import torch
from torch import Tensor

from pytest_accelbench import AccelBench, Precision

from .common import SIZES, every_case, measure


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos + torch.cat((-second, first), dim=-1) * sin

    return rotate(q), rotate(k)


def reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    half = q.shape[-1] // 2
    c, s = cos[..., :half], sin[..., :half]
    planes = [(x[..., :half], x[..., half:]) for x in (q, k)]
    return tuple(torch.cat((a * c - b * s, a * s + b * c), dim=-1) for a, b in planes)


def liger(kernels: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return kernels.liger_rope(q, k, cos, sin)


@every_case
def test_rope(accelbench: AccelBench, precision: Precision) -> None:
    size = SIZES[accelbench.case.size]
    width = size.hidden // size.heads
    q, k = (torch.randn(1, size.heads, size.tokens, width, dtype=precision.dtype, requires_grad=True) for _ in "qk")
    angles = torch.outer(torch.arange(size.tokens), 10000 ** -(torch.arange(0, width, 2) / width)).repeat(1, 1, 2)
    cos, sin = angles.cos().to(precision.dtype), angles.sin().to(precision.dtype)
    measure(accelbench.using(reference=reference), rope, q, k, cos, sin, liger=liger)

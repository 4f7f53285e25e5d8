import math

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_accelbench import AccelBench, Precision

from .common import SIZES, every_case


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


@pytest.mark.accel(donated_buffer=True)  # Fused attention has broken before with donation turned off.
@every_case
def test_attention(accelbench: AccelBench, precision: Precision) -> None:
    size = SIZES[accelbench.case.size]
    shape = 4, size.heads, size.tokens // 4, size.hidden // size.heads
    accelbench.using(reference=reference)(attention, *(torch.randn(shape, dtype=precision.dtype) for _ in "qkv"))

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_accelbench import AccelBench, Precision

from .common import SIZES, every_case, measure, rowwise_bytes

EPSILON = 1e-6


def rms_norm(x: Tensor, scale: Tensor) -> Tensor:
    return F.rms_norm(x, scale.shape, scale.to(x.dtype), EPSILON)


def reference(x: Tensor, scale: Tensor) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + EPSILON).sqrt() * scale


def liger(kernels: Any, x: Tensor, scale: Tensor) -> Any:
    return kernels.liger_rms_norm(x, scale, EPSILON)


@every_case
def test_rms_norm(accelbench: AccelBench, precision: Precision) -> None:
    size = SIZES[accelbench.case.size]
    x = torch.randn(size.tokens, size.hidden, dtype=precision.dtype) + 1
    checked = accelbench.using(reference=reference, bytes=rowwise_bytes(accelbench, x))
    measure(checked, rms_norm, x, torch.randn(size.hidden), liger=liger)

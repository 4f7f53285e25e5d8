from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_accelbench import AccelBench, Precision

from .common import SIZES, every_case, measure, rowwise_bytes


def softmax(x: Tensor) -> Tensor:
    return F.softmax(x, dim=-1)


def reference(x: Tensor) -> Tensor:
    powers = (x - x.detach().amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def liger(kernels: Any, x: Tensor) -> Any:
    return kernels.liger_softmax(x)


@every_case
def test_softmax(accelbench: AccelBench, precision: Precision) -> None:
    size = SIZES[accelbench.case.size]
    x = torch.randn(size.tokens, size.hidden, dtype=precision.dtype)
    measure(accelbench.using(reference=reference, bytes=rowwise_bytes(accelbench, x)), softmax, x, liger=liger)

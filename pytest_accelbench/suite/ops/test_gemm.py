import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_accelbench import AccelBench, Precision

from .common import SIZES, every_case, weight


def gemm(x: Tensor, w: Tensor) -> Tensor:
    return F.linear(x, w)


def reference(x: Tensor, w: Tensor) -> Tensor:
    parts = [a @ b.T for a, b in zip(x.chunk(2, dim=1), w.chunk(2, dim=1), strict=True)]
    return parts[0] + parts[1]


@every_case
def test_gemm(accelbench: AccelBench, precision: Precision) -> None:
    size = SIZES[accelbench.case.size]
    x = torch.randn(size.tokens, size.hidden, dtype=precision.dtype)
    accelbench.using(reference=reference)(gemm, x, weight(size.inner, size.hidden))

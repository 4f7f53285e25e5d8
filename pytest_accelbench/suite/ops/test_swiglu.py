from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_accelbench import AccelBench, Precision

from .common import SIZES, every_case, measure, weight


def swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def reference(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    a = x @ gate.T
    return (a / (1 + torch.exp(-a)) * (x @ up.T)) @ down.T


def liger(kernels: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(kernels.liger_swiglu(F.linear(x, gate), F.linear(x, up)), down)


@every_case
def test_swiglu(accelbench: AccelBench, precision: Precision) -> None:
    size = SIZES[accelbench.case.size]
    x = torch.randn(size.tokens, size.hidden, dtype=precision.dtype)
    weights = weight(size.inner, size.hidden), weight(size.inner, size.hidden), weight(size.hidden, size.inner)
    measure(accelbench.using(reference=reference), swiglu, x, *weights, liger=liger)

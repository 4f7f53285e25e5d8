from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_accelbench import AccelBench, Precision

from .common import SIZES, every_case, measure, rowwise_bytes

EPSILON = 1e-5


def layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    if x.is_cpu and torch.is_grad_enabled() and scale.dtype.itemsize < 4:
        # torch's CPU backward sums the gradients of `scale` and `shift` in the type of `x`, one sum for each thread.
        # In bfloat16 on one thread they are off by 2% at 256 rows, and by 7% at 4,096. So apply the two apart.
        return torch.addcmul(shift, F.layer_norm(x, scale.shape, eps=EPSILON), scale)
    # Under amp this runs in float32, which CUDA's autocast arranges and the CPU's does not.
    return F.layer_norm(x.to(scale.dtype), scale.shape, scale, shift, EPSILON)


def reference(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + EPSILON).sqrt() * scale + shift


def liger(kernels: Any, x: Tensor, scale: Tensor, shift: Tensor) -> Any:
    return kernels.liger_layer_norm(x, scale, shift, EPSILON)


@every_case
def test_layer_norm(accelbench: AccelBench, precision: Precision) -> None:
    size = SIZES[accelbench.case.size]
    x = torch.randn(size.tokens, size.hidden, dtype=precision.dtype) + 1
    checked = accelbench.using(reference=reference, bytes=rowwise_bytes(accelbench, x))
    measure(checked, layer_norm, x, torch.randn(size.hidden), torch.randn(size.hidden), liger=liger)

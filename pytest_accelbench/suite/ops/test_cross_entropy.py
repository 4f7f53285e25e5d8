from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_accelbench import AccelBench, Precision

from .common import SIZES, every_case, measure, wide


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(wide(logits), target)


def reference(logits: Tensor, target: Tensor) -> Tensor:
    return (logits.exp().sum(-1).log() - logits.gather(-1, target[:, None])[:, 0]).mean()


def liger(kernels: Any, logits: Tensor, target: Tensor) -> Any:
    return kernels.liger_cross_entropy(logits, target)


@every_case
def test_cross_entropy(accelbench: AccelBench, precision: Precision) -> None:
    size = SIZES[accelbench.case.size]
    logits = torch.randn(size.tokens, size.vocabulary, dtype=precision.dtype)
    target = torch.randint(size.vocabulary, (size.tokens,))
    measure(accelbench.using(reference=reference), cross_entropy, logits, target, liger=liger)

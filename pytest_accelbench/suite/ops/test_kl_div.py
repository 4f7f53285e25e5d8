from typing import Any

import torch
from torch import Tensor

from pytest_accelbench import AccelBench, Precision

from .common import SIZES, every_case, measure, wide


def kl_div(log_student: Tensor, teacher: Tensor) -> Tensor:
    # Not F.kl_div, whose gradient torch_xla 2.9 drops under autocast when it is compiled.
    return wide(teacher.xlogy(teacher) - teacher * log_student).sum() / len(teacher)


def reference(log_student: Tensor, teacher: Tensor) -> Tensor:
    return (teacher * (teacher.log() - log_student)).sum(-1).mean()


def liger(kernels: Any, log_student: Tensor, teacher: Tensor) -> Any:
    return kernels.liger_kl_div(log_student, teacher, reduction="batchmean")


def scaled(loss: Tensor) -> Tensor:
    """Scale the loss as GradScaler would. A gradient is about 1 / (tokens * vocabulary), which float16 rounds to 0."""
    return loss * 2**15


@every_case
def test_kl_div(accelbench: AccelBench, precision: Precision) -> None:
    size = SIZES[accelbench.case.size]
    log_student = torch.randn(size.tokens, size.vocabulary).log_softmax(-1).to(precision.dtype)
    teacher = torch.rand(size.tokens, size.vocabulary).mul_(4).softmax(-1).to(precision.dtype)  # None is 0 in fp16.
    if precision.dtype == torch.float16 and accelbench.case.mode != "fwd":
        accelbench = accelbench.using(loss=scaled)
    measure(accelbench.using(reference=reference), kl_div, log_student.requires_grad_(), teacher, liger=liger)

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_accelbench import AccelBench, Precision

from .common import SIZES, beside_liger, every_case, weight, wide

CHUNKS = 8


def unfused(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(wide(F.linear(x, w)), target)


class Chunked(torch.autograd.Function):
    """Holds the logits of one chunk of tokens at a time, and computes them again in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, target: Tensor) -> Tensor:
        ctx.save_for_backward(x, w, target)
        pieces = zip(x.chunk(CHUNKS), target.chunk(CHUNKS), strict=True)
        losses = [F.cross_entropy(wide(rows @ w.T), wanted, reduction="sum") for rows, wanted in pieces]
        return torch.stack(losses).sum() / len(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        x, w, target = ctx.saved_tensors
        x_grads, w_grad = [], torch.zeros_like(w, dtype=upstream.dtype)
        for rows, wanted in zip(x.chunk(CHUNKS), target.chunk(CHUNKS), strict=True):
            slope = wide(rows @ w.T).softmax(-1)
            slope = slope.scatter(1, wanted[:, None], slope.gather(1, wanted[:, None]) - 1).to(x.dtype)
            x_grads.append(slope @ w)
            w_grad += slope.T @ rows
        scale = upstream / len(x)
        return torch.cat(x_grads) * scale, w_grad.mul_(scale).to(w.dtype), None


def fused_linear_cross_entropy(x: Tensor, w: Tensor, target: Tensor) -> Any:
    return Chunked.apply(x, w.to(x.dtype), target)  # type: ignore[no-untyped-call]


def reference(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    return ((x @ w.T).logsumexp(-1) - (x * w[target]).sum(-1)).mean()


def liger(kernels: Any, x: Tensor, w: Tensor, target: Tensor) -> Any:
    return kernels.liger_fused_linear_cross_entropy(x, w, target)


@every_case
def test_fused_linear_cross_entropy(accelbench: AccelBench, precision: Precision) -> None:
    size = SIZES[accelbench.case.size]
    x = torch.randn(4 * size.tokens, size.hidden, dtype=precision.dtype)
    target = torch.randint(size.vocabulary, (len(x),))
    functions = {**beside_liger(accelbench, unfused, liger), "chunked": fused_linear_cross_entropy}
    accelbench.using(reference=reference).compare(functions, x, weight(size.vocabulary, size.hidden), target)

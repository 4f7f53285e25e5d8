"""What the operator benchmarks share: their axes, their sizes, and Liger's kernels."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import pytest
import torch

from pytest_accelbench import AccelBench

every_case = pytest.mark.accel(mode=["fwd", "bwd", "fwd_bwd"], compile=["eager", "default"])


class Sizes(NamedTuple):
    tokens: int
    hidden: int
    inner: int
    heads: int
    vocabulary: int


SIZES = {
    "small": Sizes(tokens=256, hidden=256, inner=704, heads=4, vocabulary=4096),
    "full": Sizes(tokens=4096, hidden=4096, inner=11008, heads=32, vocabulary=32000),  # Llama 2 7B.
}


def weight(outputs: int, inputs: int) -> torch.Tensor:
    """Return a matrix that keeps activations near unit size."""
    return torch.randn(outputs, inputs).mul_(inputs**-0.5)


def wide(logits: torch.Tensor) -> torch.Tensor:
    """Return logits in float32 at least, as language models do. XLA would sum a bfloat16 loss in bfloat16."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def rowwise_bytes(accelbench: AccelBench, x: torch.Tensor) -> int:
    """Return the least traffic of an operator that reads `x` and writes as much. Backward also reads a gradient."""
    return {"fwd": 2, "bwd": 3, "fwd_bwd": 5}[accelbench.case.mode] * x.nbytes


def beside_liger(
    accelbench: AccelBench, fn: Callable[..., Any], liger: Callable[..., Any]
) -> dict[str, Callable[..., Any]]:
    """Return `fn`, and `liger` too where it can run: it is given Liger's functional module first."""
    case = accelbench.case
    if case.device.type != "cuda" or case.compile != "eager" or not find_spec("liger_kernel"):
        return {"torch": fn}
    from liger_kernel.transformers import functional

    return {"torch": fn, "liger": lambda *args: liger(functional, *args)}


def measure(accelbench: AccelBench, fn: Callable[..., Any], *args: Any, liger: Callable[..., Any]) -> None:
    """Measure `fn`, beside Liger's kernel if there is one."""
    functions = beside_liger(accelbench, fn, liger)
    if len(functions) > 1:
        accelbench.compare(functions, *args)
    else:
        accelbench(fn, *args)

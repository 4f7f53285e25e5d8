"""An autotuned Triton kernel that negates a tensor. Importing this needs Triton."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

_CONFIGS = [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in ((256, 2), (1024, 4), (4096, 8))]


# Triton reads a kernel's annotations as its own types.
def _negate(source, target, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    tl.store(target + offsets, -tl.load(source + offsets, mask=inside), mask=inside)


def untuned_negate() -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a new function, which tunes itself in its first call on each size."""
    kernel = triton.autotune(_CONFIGS, key=["count"])(triton.jit(_negate))

    def negate(x: torch.Tensor) -> torch.Tensor:
        result, count = torch.empty_like(x), x.numel()
        kernel[lambda config: (triton.cdiv(count, config["BLOCK"]),)](x, result, count)
        return result

    return negate

"""What backward starts from, and where it ends."""

from collections.abc import Iterable

import torch

from .._compat.torch import stored_values
from ..backends.base import Backend


def upstream_for(root: torch.Tensor, number: int, backend: Backend, *, unit_scalar: bool = True) -> torch.Tensor:
    """Return a seeded random gradient for an output. Ones would give softmax a zero gradient."""
    generator = torch.Generator().manual_seed(1000 + number)

    def random(like: torch.Tensor) -> torch.Tensor:
        # bfloat16 values are the same at every precision.
        values = torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu").bfloat16().float()
        if like.ndim:
            return values
        return torch.ones_like(values) if unit_scalar else values.sigmoid().bfloat16().float() - 1.5

    with backend.meter.unseen():
        if root.is_nested or root.layout != torch.strided:
            gradient = root.detach().clone()
            values = gradient.values() if root.is_nested else stored_values(gradient)
            values.copy_(random(values))
            return gradient
        if root.is_complex() and (root.ndim or not unit_scalar):
            return backend.sharding.like(torch.complex(random(root), random(root)), root)
        return backend.sharding.like(random(root), root)


def extent(tensor: torch.Tensor) -> object:
    """Return a shape that can be compared. A nested tensor's own is a symbol, or is missing."""
    return ("nested", tensor.size(0), tensor.numel()) if tensor.is_nested else tensor.shape


def copy_for(root: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Return a copy of a gradient that fits `root`. A jagged one must share its offsets."""
    if root.layout == torch.jagged and root.shape != gradient.shape:
        fitted = torch.empty_like(root.detach())
        fitted.values().copy_(gradient.values())
        return fitted
    return gradient.clone()


def leaves_behind(roots: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Find the leaves of an autograd graph, which include those that the function holds in a closure."""
    found, pending, seen = [], [root.grad_fn for root in roots], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                found.append(node.variable)
            pending += [following for following, _ in node.next_functions]
    return found

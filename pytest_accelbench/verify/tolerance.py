"""Decide whether a tensor is close enough to the reference's.

The *judge* is the reference's result in float64. The allowance is a multiple of the reference's own distance from
the judge, plus a *floor* of a few rounding steps.
"""

from contextlib import suppress
from dataclasses import dataclass

import torch

from ..backends.base import Backend
from ..state.tensors import same_bits

# How many times the reference's own error is allowed, and how many epsilons besides. Coarse types accumulate in
# float32 and round once. Wider ones round at every step of a sum, so its order alone changes the error tenfold.
_COARSE, _WIDE = (4, 1), (16, 128)
_LARGE = 2**20


@dataclass(frozen=True)
class Tolerance:
    """How far a result may be off. `rtol` and `atol` are the user's, and replace the computed allowance."""

    #: The rounding step of the case's arithmetic, where it is coarser than the result's dtype shows.
    epsilon: float = 0.0
    rtol: float | None = None
    atol: float | None = None
    #: Without a judge the reference's own error is unknown, so the floor is multiplied by this.
    floors_without_judge: int = 4
    #: The device that compares large tensors. On the host, a language model's logits take a minute in float64.
    on: Backend | None = None

    def violation(self, actual: torch.Tensor, reference: torch.Tensor, judge: torch.Tensor | None) -> str | None:
        """Describe the worst disagreement beyond the allowance, if there is one. All three are on the host."""
        if self.on and actual.numel() >= _LARGE:
            with suppress(torch.OutOfMemoryError), self.on.meter.unseen():
                device = self.on.device
                there = None if judge is None else judge.to(device)
                return self._violation(actual.to(device), reference.to(device), there)
        return self._violation(actual, reference, judge)

    def _violation(self, actual: torch.Tensor, reference: torch.Tensor, judge: torch.Tensor | None) -> str | None:
        if actual.shape != reference.shape:
            return f"has shape {list(actual.shape)}, expected {list(reference.shape)}"
        if not actual.numel():
            return None
        judged_by_bounds = judge is not None and (self.rtol, self.atol) != (None, None)
        if not judged_by_bounds and same_bits(actual, reference) and not actual.isnan().any():
            return None
        if judge is not None and judge.shape != reference.shape:  # Rounding may decide a shape, as for `x[x > 0.1]`.
            judge = None
        if not (reference.is_floating_point() or reference.is_complex()):
            wrong = actual != reference
            return _describe_worst(wrong.double(), actual, reference, "none") if wrong.any() else None

        epsilon = max(self.epsilon, torch.finfo(reference.dtype).eps)
        own_errors, epsilons = _COARSE if epsilon > 1e-4 else _WIDE
        floor = epsilons * epsilon * (self.floors_without_judge if judge is None else 1)
        actual, reference = _wide(actual), _wide(reference)
        truth = reference if judge is None else _wide(judge)
        if actual.isnan().any():
            return _describe_worst(actual.isnan().double(), actual, truth, "no NaN")
        same_infinity = actual.isinf() & ((actual == truth) | (actual == reference))
        error = torch.where(same_infinity, 0.0, (actual - truth).abs()).nan_to_num(torch.inf, torch.inf)
        own, size = _finite((reference - truth).abs()), _finite(truth.abs() * reference.isfinite())

        atol = own_errors * own.max() + floor * _rms(size) if self.atol is None else self.atol
        allowed = atol + (floor if self.rtol is None else self.rtol) * size
        if (error > allowed).any():
            excess = error - allowed
            return _describe_worst(excess, actual, truth, f"{allowed.flatten()[excess.argmax()]:.3g}")
        if self.rtol is None and self.atol is None:
            # A few large elements can set the allowance above so high that all the small ones could be wrong.
            typical = own_errors * _rms(own) + 2 * floor * _rms(size)
            if _rms(error) > typical:
                return _describe_worst(
                    error, actual, truth, f"a root mean square of {typical:.3g}, got {_rms(error):.3g}"
                )
        return None


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def _rms(tensor: torch.Tensor) -> float:
    return float(tensor.square().mean().sqrt())


def _describe_worst(badness: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor, allowed: str) -> str:
    index = tuple(int(each) for each in torch.unravel_index(badness.argmax(), badness.shape)) if badness.ndim else ()
    return (
        f"is {actual[index].item():.6g} at {list(index)}, expected {expected[index].item():.6g} "
        f"(allowed: {allowed}; {int((badness > 0).sum())} of {badness.numel()} elements differ)"
    )

"""The settings that decide what one call does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..backends.base import Backend
from .precision import Precision


@dataclass(frozen=True)
class Mode:
    """Which passes a call runs, on which device and at which precision."""

    #: `fwd`, `bwd` or `fwd_bwd`.
    name: str
    backend: Backend
    precision: Precision
    #: Record the autograd graph in `fwd`.
    grad: bool = False
    #: Reduces the output to what backward starts from.
    loss: Callable[[Any], Any] | None = None
    #: Makes an optimizer from the trainable parameters.
    optimizer: Callable[[list[torch.Tensor]], Any] | None = None

    @property
    def backward(self) -> bool:
        return self.name != "fwd"

    @property
    def steps(self) -> bool:
        """Whether each call ends with an optimizer step."""
        return self.name == "fwd_bwd" and self.optimizer is not None

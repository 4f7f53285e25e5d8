"""Count the operators of one eager call and their FLOPs, and record where they ran."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from .._compat.dynamo import force_eager
from .._compat.torch import OperatorSpy, packet_of
from ..backends.base import Backend
from ..backends.work import Work
from ..errors import AccelError
from ..state.objects import listed_tensors
from ..state.tensors import ORDINARY_FLOATS, address_of

__tracebackhide__ = True

_MOVES = {"_to_copy", "copy_", "_local_scalar_dense", "lift_fresh", "detach"}
NO_ARITHMETIC = {"profiler", "prim", "prims", "c10d", "_c10d_functional", "_dtensor"}
# Operators with many FLOPs. If one has no formula, the total is unknown.
_HEAVY = re.compile(
    r"m[mv]_?$|mm_reduce|matmul|dot$|conv(?!ert)|attention|transformer|rnn|lstm|gru|linalg_(?!vector)|fft|linear$|cdist"
)


class OperatorCounter:
    """Makes one eager call when it is constructed, and counts that call's operators.

    Without `wait` the result is dropped, so a lazy device never computes it.
    """

    def __init__(self, work: Work, backend: Backend, *, wait: bool = False) -> None:
        self._backend = backend
        #: How often each operator ran, by name and the shapes of its tensors.
        self.dispatched: Counter[tuple[str, tuple[object, ...]]] = Counter()
        #: How many elements the operators read and wrote, views aside.
        self.elements = 0
        #: The ordinary floating types that were computed in.
        self.dtypes: set[torch.dtype] = set()
        self._ops = 0
        self._flops: Counter[torch.dtype] = Counter()
        self._complete = self._all_counted = True
        self._computed: set[torch.device] = set()
        self._touched: set[torch.device] = set()
        try:
            with work.context(), force_eager():
                prepared = work.prepare and work.prepare()
                if wait:
                    backend.wait(prepared)
                with OperatorSpy(self._seen):
                    results = work.run()
                if wait:
                    backend.wait(results)
        except Exception as error:
            # A call that works compiled may not fit uncompiled, or may not run under a dispatch mode.
            refused = isinstance(error, NotImplementedError) or type(error).__module__.startswith("torch._dynamo")
            if not (refused or backend.is_out_of_memory(error)):
                raise
            self._complete = False

    @property
    def ops(self) -> int | None:
        return self._ops if self._complete else None

    @property
    def flops(self) -> int | None:
        """FLOPs in matrix products, convolutions and attention. A call with none of them is not counted."""
        return (self._flops.total() or None) if self.counted_all else None

    @property
    def counted_all(self) -> bool:
        """Tell whether every heavy operator had a formula for its FLOPs."""
        return self._complete and self._all_counted

    @property
    def product_dtype(self) -> torch.dtype | None:
        """The type in which most of those FLOPs were done."""
        return self._flops.most_common(1)[0][0] if self._flops else None

    def check_device(self, output: object) -> None:
        """Fail if work ran on a device that the timer does not wait for, or if none ran on the case's device."""
        device = self._backend.device
        used = set(self._computed)
        if device not in self._touched:
            used |= {tensor.device for tensor in listed_tensors(output)}
        unwaited = {each for each in used if each != device and each.type not in ("cpu", "meta")}
        if unwaited or (used and device not in used):
            others = ", ".join(sorted(map(str, unwaited or used)))
            raise AccelError(
                f"The work ran on {others}, but this case is on {self._backend.id}. Pass tensors and modules as "
                "arguments so that they are placed, or make them on the `device` fixture."
            )

    def _seen(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        namespace = getattr(operator, "namespace", "")
        if namespace == "profiler":
            return
        self._ops += 1
        name = packet_of(operator).__name__
        operands = tensors_among((*args, *kwargs.values()))
        tensors = operands + tensors_among((result,))
        devices = {tensor.device for tensor in tensors}
        self._touched |= devices
        self.dispatched[name, tuple(map(_shape, operands or tensors))] += 1
        if not getattr(operator, "is_view", False):
            self.elements += sum(tensor.numel() for tensor in tensors)
            if name not in _MOVES:
                self._computed |= devices
                self.dtypes |= {tensor.dtype for tensor in tensors if tensor.dtype in ORDINARY_FLOATS}
        # The CPU's attention and the in-place products have no formula of their own.
        twin = getattr(torch.ops.aten, name.replace("_for_cpu", "").removesuffix("_"), None)
        formula = flop_registry.get(packet_of(operator)) or (namespace == "aten" and flop_registry.get(twin))
        if formula and any(map(_is_sparse, tensors)):  # The formulas go by shape.
            self._all_counted = False
        elif formula and name.startswith("convolution_backward"):
            self._flops[args[0].dtype] += _convolution_backward_flops(*args)
        elif formula and namespace != "higher_order":
            self._count_flops(formula, args, kwargs, result)
        elif namespace not in NO_ARITHMETIC and (namespace != "aten" or _HEAVY.search(name)):
            self._all_counted = False

    def _count_flops(self, formula: Any, args: Any, kwargs: Any, result: Any) -> None:
        # CUDA's products take an `out_dtype`, which the formulas have no place for.
        operands = [each for each in args if not isinstance(each, torch.dtype)]
        try:
            self._flops[tensors_among(args)[0].dtype] += int(formula(*operands, **kwargs, out_val=result))
        except Exception:  # A third party's formula may raise anything.
            self._all_counted = False


def memory_of(tensor: torch.Tensor) -> int:
    """Return a key that a tensor shares with its views."""
    return address_of(tensor) or id(tensor)


def _convolution_backward_flops(upstream: torch.Tensor, given: torch.Tensor, weight: torch.Tensor, *rest: Any) -> int:
    """Each of the two gradients costs what forward does. torch's formula ignores groups in that of the weight."""
    *_, transposed, _, _, wanted = rest
    return 2 * (given if transposed else upstream).numel() * weight.shape[1:].numel() * sum(wanted[:2])


def tensors_among(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_among(value)
    return found


def _shape(tensor: torch.Tensor) -> object:
    return "nested" if tensor.is_nested else tuple(tensor.shape)


def _is_sparse(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor has fewer elements than its shape says."""
    dense = (tensor.layout == torch.strided or tensor.is_mkldnn) and not tensor.is_nested
    return not dense or isinstance(tensor, torch.sparse.SparseSemiStructuredTensor)

"""One eager call, operator by operator: how many there are, their FLOPs, and where they ran."""

import re
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from .._compat.torch import OperatorSpy, force_eager, packet_of
from ..backends.base import Backend
from ..backends.work import Work
from ..errors import AccelError
from .placing import tensors_in

__tracebackhide__ = True

_MOVES = {"_to_copy", "copy_", "_local_scalar_dense", "lift_fresh", "detach"}
_NO_ARITHMETIC = {"profiler", "prim", "prims", "c10d", "_c10d_functional", "_dtensor"}
# A count that leaves out one of these would be far too low.
_HEAVY = re.compile(r"m[mv]_?$|dot$|conv(?!ert)|attention|transformer|rnn|lstm|gru|linalg_(?!vector)|fft|linear$|cdist")


class OperatorCounter:
    def __init__(self, work: Work, backend: Backend) -> None:
        self._backend = backend
        self._ops = self._flops = 0
        self._complete = self._all_counted = True
        self._computed: set[torch.device] = set()
        self._touched: set[torch.device] = set()
        try:
            with work.context(), force_eager():
                if work.prepare:
                    work.prepare()
                with OperatorSpy(self._seen):
                    work.run()
        except Exception as error:
            # A call that works compiled may not fit uncompiled, or may refuse to be watched.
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
        return (self._flops or None) if self._complete and self._all_counted else None

    def check_device(self, output: object) -> None:
        """Refuse work that the case's timer would not wait for, or that was not done on its device at all."""
        device = self._backend.device
        used = set(self._computed)
        if device not in self._touched:
            used |= {tensor.device for tensor in tensors_in(output).values()}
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
        devices = {tensor.device for tensor in tensors_in((args, kwargs, result)).values()}
        self._touched |= devices
        if name not in _MOVES and not getattr(operator, "is_view", False):
            self._computed |= devices
        # The CPU's attention and the in-place products have no formula of their own.
        twin = getattr(torch.ops.aten, name.replace("_for_cpu", "").removesuffix("_"), None)
        formula = flop_registry.get(packet_of(operator)) or (namespace == "aten" and flop_registry.get(twin))
        if formula and namespace != "higher_order":
            self._flops += int(formula(*args, **kwargs, out_val=result))
        elif namespace not in _NO_ARITHMETIC and (namespace != "aten" or _HEAVY.search(name)):
            self._all_counted = False

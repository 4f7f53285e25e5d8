"""Choose what newly allocated memory holds, inside custom operators too. It needs the dispatcher's private names."""

import operator as operators
from functools import reduce
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .torch import is_wrapper_subclass, packet_of

ALLOCATORS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_BUILT_IN = {"aten", "prim", "prims", "profiler", "higher_order", "c10d", "_c10d_functional", "_dtensor"}


class NewBytesZeroed(TorchDispatchMode):
    """Have `torch.empty` and its kin give zeros for bool, int8 and uint8. Use it under `force_eager`."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        #: Such a tensor has been allocated.
        self.was_used = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        is_custom = getattr(operator, "namespace", "aten") not in _BUILT_IN and hasattr(operator, "redispatch")
        if is_custom and tensors and not types and not any(map(is_wrapper_subclass, tensors)):
            # A mode is off while it handles an operator. Turn it on again, and go straight to the device's kernel.
            keys = reduce(operators.or_, map(torch._C._dispatch_keys, tensors))
            below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
            with self:
                return operator.redispatch(keys & below, *args, **kwargs)
        result = operator(*args, **kwargs)
        is_new = packet_of(operator).__name__ in ALLOCATORS and isinstance(result, torch.Tensor)
        if is_new and result.dtype in (torch.bool, torch.int8, torch.uint8) and result.numel():
            self.was_used = True
            result.zero_()
        return result

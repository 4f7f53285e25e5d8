"""Trace which inputs each of a call's operators depends on."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from .._compat.torch import packet_of
from ..count.operators import memory_of, tensors_among

_PRODUCT = re.compile(r"m[mv]_?$|matmul|convolution|attention")
_WITH_A_SUMMAND = {"addmm", "addmv", "addbmm", "baddbmm"}


class Lineage:
    """Follows a call's operators, to find a product that has some of `among` behind it and none of `others`."""

    def __init__(self, among: Iterable[torch.Tensor], others: Iterable[torch.Tensor]) -> None:
        # What lies behind each piece of memory: `True` for one of `among`, and `False` for one of `others`.
        self._behind = {memory_of(each): {True} for each in among} | {memory_of(each): {False} for each in others}
        self.product: str | None = None

    def seen(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        operands = tensors_among((*args, *kwargs.values()))
        sources = [self._behind.get(memory_of(each), set()) for each in operands]
        behind = set().union(*sources)
        name = packet_of(operator).__name__
        factors = set().union(*sources[1:3]) if name in _WITH_A_SUMMAND else behind
        if factors == {True} and _PRODUCT.search(name):
            self.product = self.product or name
        for tensor in tensors_among((result,)):
            self._behind[memory_of(tensor)] = behind

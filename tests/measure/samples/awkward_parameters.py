import enum

import numpy
import pytest
import torch


class Plain:
    pass


VALUES = {
    "dtype": torch.bfloat16,
    "number": numpy.int64(8),
    "tensor": torch.ones(2, 3),
    "function": torch.relu,
    "long": list(range(10**5)),
    "nested": {(1, 2): [torch.device("cpu"), float("inf")]},
    "shape": (2, 3),
    "member": enum.Enum("Kind", "A").A,
    "object": Plain(),
    "text": "x" * 10**5,
}


@pytest.mark.parametrize(list(VALUES), [list(VALUES.values())], ids=["all"])
def test_a(accelbench, dtype, number, tensor, function, long, nested, shape, member, object, text):
    accelbench(int)

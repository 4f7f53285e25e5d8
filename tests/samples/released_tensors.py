"""Cases that keep weak references to their tensors."""

import gc
import weakref

import pytest
import torch

alive = []


@pytest.mark.accel(mode=["fwd", "fwd_bwd"], compile=["eager", "aot_eager"])
def test_a(accelbench):
    model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    measured = accelbench(model, x)
    alive.extend(map(weakref.ref, (model.weight, x, measured.output)))


def test_after():
    gc.collect()
    assert [each() for each in alive] == [None] * 12

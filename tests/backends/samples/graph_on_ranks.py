"""A forward and a backward case that act as if on ranks."""

import dataclasses

import fakecuda
import pytest
import torch


@pytest.mark.accel(mode=["fwd", "bwd"])
def test_a(accelbench):
    context = accelbench._context
    context.coordination = dataclasses.replace(context.coordination, slowest=float)
    accelbench(lambda x: fakecuda.driver.launch(1e-3) or x * 2, torch.ones(2))

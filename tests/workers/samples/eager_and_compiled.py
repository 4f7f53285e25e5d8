"""Eager and compiled cases in turn."""

import pytest
import torch


@pytest.mark.accel(mode=["fwd", "bwd"], compile=["eager", "aot_eager"])
def test_a(accelbench):
    accelbench(lambda x: x * 2, torch.ones(2))

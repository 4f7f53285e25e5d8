"""A test that asks for a TPU."""

import pytest
import torch


@pytest.mark.accel(device="tpu")
def test_a(accelbench):
    accelbench(torch.sin, torch.ones(2))

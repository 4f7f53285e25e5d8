"""A layer that is large enough to keep a GPU busy."""

import pytest
import torch


@pytest.mark.accel(mode=["fwd", "bwd", "fwd_bwd"])
def test_a(accelbench):
    measured = accelbench(torch.nn.Linear(4096, 4096), torch.randn(4096, 4096))
    assert measured.peak_memory
    assert measured.tflops < 10_000

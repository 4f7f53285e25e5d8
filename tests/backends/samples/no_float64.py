"""A reference that loses its input in float32, on a device that has no float64."""

import fakedev
import pytest
import torch


def narrow(tensor, on_device=fakedev._on_device):
    if tensor.dtype == torch.float64:
        raise TypeError("the device has no float64")
    return on_device(tensor)


fakedev._on_device = narrow


# In float32 it gives 0. Without a run in float64, that would be taken for the truth.
def lossy(x):
    return (x + 1e9) - 1e9


@pytest.mark.accel(mode="fwd_bwd")
def test_a(accelbench):
    accelbench.using(reference=lossy)(lambda x: x * 1, torch.ones(2))

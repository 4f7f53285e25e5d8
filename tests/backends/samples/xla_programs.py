"""One product at each precision."""

import pytest
import torch


@pytest.mark.accel(precision=["fp32", "tf32"], compile=["eager", "default"])
def test_product(accelbench, device):
    a, b = torch.randn(8, 8).to(device), torch.randn(8, 8).to(device)
    assert (a @ b).cpu().shape == (8, 8)  # The same graph, at the default precision.
    accelbench(torch.mm, a, b)

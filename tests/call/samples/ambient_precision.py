import pytest
import torch


@pytest.mark.accel(precision=["fp32", "keep"])
def test_autocast(accelbench):
    with torch.autocast("cpu", torch.bfloat16):
        accelbench(torch.mm, torch.eye(2), torch.eye(2))


@pytest.mark.accel(precision=["fp32", "tf32", "keep"])
def test_flags(accelbench):
    torch.set_float32_matmul_precision("medium")
    try:
        accelbench(torch.mm, torch.eye(2), torch.eye(2))
    finally:
        torch.set_float32_matmul_precision("highest")

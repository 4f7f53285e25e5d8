import pytest
import torch


@pytest.mark.accel(compile=["default", "max-autotune"], precision="fp32")
def test_it(accelbench):
    measured = accelbench(lambda table, ids: table[ids] @ table[:64].T, torch.ones(512, 64), torch.arange(8))
    assert measured.speedup > 0
    assert measured.bound
    assert measured.bytes == 4 * (8 * 64 + 64 * 64 + 8 * 64) + 8 * 8

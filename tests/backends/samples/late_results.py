"""Results that are written only once the device is waited for."""

import fakecuda
import pytest
import torch


@pytest.mark.accel(mode=["fwd", "fwd_bwd"])
def test_a(accelbench, monkeypatch):
    pending = []

    def late(value):
        fakecuda.driver.launch(1e-3)
        pending.append(((result := torch.zeros_like(value)).numpy(), value.numpy()))
        return result

    def wait(self, results=None):
        fakecuda.driver.synchronize()
        while pending:
            result, value = pending.pop()
            result[:] = value

    monkeypatch.setattr(fakecuda.Backend, "wait", wait)

    class Negate(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: late(-x.detach()))

    accelbench.using(reference=torch.neg)(Negate.apply, torch.randn(8))

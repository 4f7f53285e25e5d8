"""Tests on `fakedev`, which the run finds by itself."""

import fakedev
import pytest
import scripted
import torch
from scripted import spend

import pytest_accelbench

fakedev.module.clock = scripted.clock
fakedev.module.spin = lambda: spend(max(0, fakedev.module.busy_until - scripted.now))
pytest_accelbench.register_deterministic_backend("fakedev", {"torch.fakedev.flag": "on"})
pytestmark = pytest.mark.benchmark(timer=scripted.clock)


def slow(fn):
    return lambda *args: fakedev.occupy(0.02) or fn(*args)


@pytest.mark.accel(mode=["fwd", "fwd_bwd"])
def test_waits(accelbench, device):
    measured = accelbench.using(reference=torch.matmul)(slow(torch.mm), torch.randn(4, 4), torch.randn(4, 4))
    assert measured.median == pytest.approx(0.02)
    assert measured.output.device == device
    assert measured.peak_memory is None
    assert measured.counts.fallbacks is None


def test_transfers(accelbench, accel_metrics, device):
    with accel_metrics.record() as seen:
        torch.ones(8).to(device).sum().item()
    seen.assert_transfers(to_device=32, to_host=4, to_device_count=1)
    with pytest.raises(AssertionError, match="bytes to_device: expected at most 31, got 32"):
        seen.assert_transfers(to_device=31)
    with pytest.raises(AssertionError, match="fakedev cannot report host fallbacks"):
        seen.assert_no_fallbacks()
    assert accelbench(slow(lambda x: (x + x).cpu()), torch.ones(4)).counts.bytes_to_host == 16


@pytest.mark.accel(deterministic=True)
def test_flag(device):
    assert torch.fakedev.flag == "on"


def test_flag_is_back():
    assert torch.fakedev.flag == "off"
    assert torch.fakedev.emptied


def test_on_the_host(accelbench):
    accelbench(slow(lambda x: (x.cpu() * 2).to(x.device)), torch.ones(2))


class TestCpuCase:
    @pytest.mark.parametrize("device", ["cpu"])
    def test_not_waited_for(self, accelbench, device):
        x = torch.ones(2).to("fakedev")
        accelbench(lambda: x + x)


def test_memory(accelbench):
    def fill(x):
        if not x.is_cpu:
            raise torch.OutOfMemoryError("no room")
        return x

    accelbench(fill, torch.ones(1))

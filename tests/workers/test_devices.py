"""What a child does with its device around a test."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from pytest_accelbench.backends import registry
from pytest_accelbench.backends.base import Backend
from pytest_accelbench.backends.cpu import CpuBackend


class Gpu(CpuBackend):
    on_host = False

    def __init__(self):
        super().__init__("gpu")
        self.device_type, self.events = "cpu", []

    @contextmanager
    def opened(self, index):
        self.events.append(index)
        with super().opened(index):
            yield

    def empty_cache(self):
        self.events.append("emptied")


def test_only_the_cases_own_device_is_probed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    gpu = Gpu()
    opened = {"cuda": (gpu, 3)}
    assert not registry.poisoned(opened, "cpu")
    assert gpu.events == []
    assert not registry.poisoned(opened, "cuda")
    assert not registry.poisoned(opened, None)  # A test that is no case.
    assert gpu.events == [3, 3]


def test_the_devices_cache_is_emptied_after_a_case(run, monkeypatch):
    gpu = Gpu()
    monkeypatch.setattr("pytest_accelbench.collection.devices.Devices._from_vendors", lambda self: [gpu])
    run("def test_a(accelbench): accelbench(torch.sin, torch.ones(2))", "--accel=gpu").passes(1)
    assert gpu.events == [None, "emptied"]


@pytest.mark.parametrize("status", ["CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED"])
def test_a_library_without_room_is_out_of_memory(run, status):
    source = f"def test_a(device): raise RuntimeError('CUDA error: {status} when calling `create(handle)`')"
    run(source).fails("test_a", "Out of memory on cpu")


def test_a_gpu_that_is_taken_says_so(monkeypatch):
    def taken(*args, **kwargs):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

    monkeypatch.setattr(torch, "empty", taken)
    monkeypatch.setattr(Backend, "_module", SimpleNamespace(synchronize=taken))
    with pytest.raises(RuntimeError, match="busy or unavailable"), Backend("meta").opened(None):
        pass


def test_a_device_without_a_distributed_backend_skips_what_needs_one(run, sample, fakedev):
    ran = run(sample("needs_collectives"), *fakedev, fresh=True)
    assert list(ran.outcomes().values()) == ["skipped"] * 2, ran.output
    assert all("no backend for torch.distributed" in why for _, why in ran.tests.values())

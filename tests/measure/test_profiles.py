"""The files of `--accel-profile`, and the time in each operator."""

import json

import pytest
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from pytest_accelbench.measure.profiles import own_times

pytestmark = pytest.mark.versions


def test_profiles_have_safe_and_unique_names(run, sample, pytester):
    run(sample("awkward_ids"), "--accel-profile=out/profiles").passes(4)
    files = list((pytester.path / "out/profiles").iterdir())
    assert len(files) == 8
    for file in files:
        assert file.name.isascii()
        assert len(file.name) < 130
        assert "aten::sin" in file.read_text()
        assert file.suffix == ".txt" or json.loads(file.read_text())["traceEvents"]


def test_a_kernel_counts_once_and_the_hosts_waits_not_at_all():
    def event(name, microseconds, device=DeviceType.CPU, kernels=(), number=0, start=0, **more):
        made = FunctionEvent(
            number, name, 0, start, start + microseconds, device_type=device, use_device="cuda", **more
        )
        for kernel, duration in kernels:
            made.append_kernel(kernel, 0, duration)
        return made

    events = [
        event("(outside operators)", 900, kernels=[("triton_add", 7)], is_user_annotation=True),
        event("(outside operators)", 200, DeviceType.CUDA, is_user_annotation=True),
        event("Activity Buffer Request", 9, kernels=[("gemm", 100)], number=1, start=5),
        event("aten::mm", 20, kernels=[("gemm", 100)], number=1),
        event("Lazy Function Loading", 2, kernels=[("gemm", 100)], number=1, start=15),
        event("cudaDeviceSynchronize", 800),
        *(event(*each, DeviceType.CUDA) for each in [("gemm", 100), ("triton_add", 7), ("replayed", 3)]),
    ]
    assert own_times(events) == {"aten::mm": 100, "triton_add": 7, "replayed": 3}

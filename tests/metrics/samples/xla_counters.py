"""The assertions on torch_xla's counters. `Mine` is in the ini key `accel_counters`."""

import pytest
import torch
import torch_xla
import torch_xla.debug.metrics as met


def fails(pattern):
    return pytest.raises(AssertionError, match=pattern)


def step(x):
    y = x.cos() * 3
    torch_xla.sync()
    return y


def test_names(device, accel_metrics):
    step(torch.ones(2).to(device))
    assert accel_metrics["xla::cos"] == 1
    assert accel_metrics["OutboundData"] >= 8
    assert accel_metrics["VirtualDeviceUsage"] == accel_metrics["aten::nonzero"] == accel_metrics["Mine"] == 0
    with fails("'CachedCompiles' is not a known counter or metric. Nearest: CachedCompile"):
        accel_metrics.assert_counter("CachedCompiles", at_most=0)
    with fails("not a known"):
        accel_metrics["aten::nonzer0"]
    with fails(r"MarkStep: expected at least 2, got 1\n  what moved: .*UncachedCompile \+1"):
        accel_metrics.assert_counter("MarkStep", at_least=2)
    with fails("the count of CompileTime: expected exactly 0, got 1"):
        accel_metrics.assert_metric("CompileTime", of="count", equals=0)
    with fails("is a metric, not a counter"):
        accel_metrics.assert_counter("CompileTime", at_most=0)
    with fails("is a counter, not a metric"):
        accel_metrics.assert_metric("MarkStep", at_most=0)


def test_recompile(device, accel_metrics):
    step(torch.ones(3).to(device))
    with accel_metrics.record() as seen:
        step(torch.ones(3).to(device))
        step(torch.ones(5).to(device))
    with fails(r"got 1\n  XLA compiled step \(test_it.py:\d+\) for inputs .*f32\[5\]"):
        seen.assert_compiles(equals=0)
    seen.assert_graph_breaks(equals=0)


def test_clearing(device, accel_metrics):
    step(torch.ones(6).to(device))
    met.clear_all()
    step(torch.ones(7).to(device))
    met.clear_counters()
    compiled = torch.compile(lambda x: x.tan() + x, backend="openxla")
    _kept = [compiled(torch.ones(7).to(device)) for _ in range(2)]
    assert accel_metrics["xla::cos"] == 2
    assert accel_metrics["UncachedCompile"] == 3
    accel_metrics.assert_compiles(equals=3)
    accel_metrics.assert_collectives(all_reduce=0)


def test_fallbacks(device, accel_metrics):
    x = torch.tensor([1.0, 0.0]).to(device)
    (x + 1).sum().item()
    accel_metrics.assert_no_fallbacks()
    with fails(r"got 1\n  test_fallbacks \(test_it.py:\d+\) needed a value on the host"):
        accel_metrics.assert_graph_breaks(equals=0)
    library = torch.library.Library("mine", "DEF")
    library.define("op(Tensor x) -> Tensor")
    library.impl("op", torch.neg, "CPU")
    x.nonzero(), torch.ops.mine.op(x)
    accel_metrics.assert_no_fallbacks(allow=["nonzero", "mine::op"])
    with fails("expected none, got 1\n  mine::op"):
        accel_metrics.assert_no_fallbacks(allow="aten::nonzero")


def test_a_compile_does_not_replay_fallbacks(device, accel_metrics):
    x = torch.randn(9).to(device)
    _kept = torch.compile(lambda x: torch.median(x * 2) + 1, backend="openxla")(x)
    assert accel_metrics["aten::median"] == 1


def test_transfers(device, accel_metrics):
    x = torch.randn(256).to(device)
    with accel_metrics.record() as seen:
        x.neg().cpu()
    accel_metrics.assert_transfers(to_device="1KiB", to_host=1024, to_host_count=1)
    with fails("bytes to_host: expected at most 0, got 1024\n.*\n  to_host: 1 KiB in 1 transfers"):
        seen.assert_transfers(to_host=0)
    with fails("transfers to_host: expected at most 0, got 1"):
        seen.assert_transfers(to_host_count=0)

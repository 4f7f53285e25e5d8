"""How torch_xla gets sharded tensors onto its devices."""

from typing import Any

import pytest
import torch

from pytest_accelbench import AccelMetrics, assert_sharded, shard

pytestmark = [pytest.mark.spmd(model=-1), pytest.mark.accel(device="xla")]
ROWS = ("model", None)


def test_a_sharded_tensor_uses_the_virtual_device(device: torch.device, mesh: Any, accel_metrics: AccelMetrics) -> None:
    shard(torch.randn(64, 32).to(device), mesh, ROWS)
    accel_metrics.assert_counter("VirtualDeviceUsage", equals=1)


def test_sharded_weights_use_the_virtual_device(device: torch.device, mesh: Any, accel_metrics: AccelMetrics) -> None:
    layer = torch.nn.Linear(128, 64).to(device)
    shard(layer.weight, mesh, ROWS)
    accel_metrics.assert_counter("VirtualDeviceUsage", at_least=1)
    assert_sharded(layer.weight, mesh, ROWS)


def test_an_unsharded_tensor_does_not(device: torch.device, accel_metrics: AccelMetrics) -> None:
    values = torch.randn(64, 32)
    torch.testing.assert_close((values.to(device) + 1).cpu(), values + 1)
    accel_metrics.assert_counter("VirtualDeviceUsage", equals=0)


def test_shards_are_uploaded_once(device: torch.device, mesh: Any, accel_metrics: AccelMetrics) -> None:
    values = torch.randn(512, 256)
    doubled = shard(values.to(device), mesh, ROWS) * 2
    assert_sharded(doubled, mesh, ROWS)
    accel_metrics.assert_metric("OutboundData", at_least=values.nbytes, at_most=2 * values.nbytes - 1)


def test_upload_waits_for_sharding(device: torch.device, mesh: Any, accel_metrics: AccelMetrics) -> None:
    tensor = torch.randn(512, 256).to(device)
    accel_metrics.assert_transfers(to_device=0)
    with accel_metrics.record() as seen:
        shard(tensor, mesh, ROWS)
    seen.assert_metric("OutboundData", equals=512 * 256 * 4)

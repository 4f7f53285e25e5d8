"""Tensor, data and fully sharded parallelism, on torch_xla and on DTensor."""

from typing import Any

import pytest
import torch
from torch import Tensor

from pytest_accelbench import AccelMetrics, Precision, assert_sharded, shard

WHOLE = (None, None)
pytestmark = pytest.mark.accel(precision="fp32")


def mlp(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return (x @ first).relu() @ second


def problem() -> tuple[Tensor, Tensor, Tensor]:
    return torch.randn(32, 64), torch.randn(64, 128) / 8, torch.randn(128, 64) / 11


def assert_same(sharded: Tensor, expected: Tensor) -> None:
    whole = sharded.full_tensor() if hasattr(sharded, "full_tensor") else sharded
    torch.testing.assert_close(whole.cpu(), expected, rtol=1e-4, atol=1e-4)


def step(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    weights = [each.detach().requires_grad_() for each in weights]
    # Autograd's own thread may hold on to the gradients for a moment, and XLA would then make them outputs too.
    with torch.autograd.set_multithreading_enabled(False):
        grads = torch.autograd.grad(mlp(x, *weights).square().sum(), weights)
    return [each.detach() - 1e-3 * grad for each, grad in zip(weights, grads, strict=True)]


@pytest.mark.spmd(model=-1)
def test_tensor_parallel_mlp(mesh: Any, precision: Precision, accel_metrics: AccelMetrics) -> None:
    x, first, second = problem()
    inputs = shard(x, mesh, WHOLE), shard(first, mesh, (None, "model")), shard(second, mesh, ("model", None))
    with precision, accel_metrics.record() as seen:
        output = shard(mlp(*inputs), mesh, WHOLE)
    seen.assert_collectives(all_reduce=1, all_gather=0, reduce_scatter=0, all_to_all=0)
    assert_same(output, mlp(x, first, second))


@pytest.mark.spmd
@pytest.mark.parametrize("spec", [WHOLE, ("data", None)], ids=["data_parallel", "fully_sharded"])
def test_training_stops_compiling(
    mesh: Any, precision: Precision, accel_metrics: AccelMetrics, spec: tuple[str | None, ...]
) -> None:
    x, *expected = problem()
    batch, weights = shard(x, mesh, ("data", None)), [shard(each, mesh, spec) for each in expected]
    for number in range(4):
        with precision, accel_metrics.record() as seen:
            weights = [shard(each, mesh, spec) for each in step(batch, weights)]
        expected = step(x, expected)
        if number >= 2:
            seen.assert_compiles(equals=0)
            seen.assert_no_fallbacks()
            seen.assert_transfers(to_host=0)
    for weight, wanted in zip(weights, expected, strict=True):
        assert_sharded(weight, mesh, spec)
        assert_same(weight, wanted)

"""Sharded benchmarks."""

from typing import Any

import pytest
import torch
from torch import Tensor

from pytest_accelbench import AccelBench, Precision, assert_replicated, assert_sharded, shard

from ..ops.common import SIZES, weight
from ..ops.test_geglu import geglu

pytestmark = pytest.mark.spmd(model=-1)


@pytest.mark.accel_budget(collectives=0)
def test_sharded_matmul(accelbench: AccelBench, mesh: Any) -> None:
    size = SIZES[accelbench.case.size]
    rows = shard(torch.randn(size.tokens, size.hidden), mesh, ("model", None))
    measured = accelbench(torch.matmul, rows, shard(weight(size.hidden, size.inner), mesh, (None, None)))
    assert_sharded(measured.output, mesh, ("model", None))


@pytest.mark.accel(mode=["fwd", "fwd_bwd"])
def test_sharded_geglu(accelbench: AccelBench, precision: Precision, mesh: Any) -> None:
    def layer(*tensors: Tensor) -> Tensor:
        return shard(geglu(*tensors), mesh, (None, None))

    size = SIZES[accelbench.case.size]
    x = shard(torch.randn(size.tokens, size.hidden, dtype=precision.dtype), mesh, (None, None))
    gate, up = (shard(weight(size.inner, size.hidden), mesh, ("model", None)) for _ in range(2))
    measured = accelbench(layer, x, gate, up, shard(weight(size.hidden, size.inner), mesh, (None, "model")))
    assert_replicated(measured.output, mesh)
    assert measured.counts.collectives

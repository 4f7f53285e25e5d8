"""A loop inside a program."""

import pytest
import torch
from torch_xla.experimental.scan import scan

from pytest_accelbench import shard

pytestmark = [pytest.mark.spmd, pytest.mark.accel(precision="fp32")]


def layer(x, weight):
    y = x @ weight
    return y, y[0, 0]


def test_a_scan_counts_for_each_turn_or_is_unknown(accelbench, mesh):
    x, weights = shard(torch.ones(8, 8), mesh, (None, "data")), shard(torch.ones(12, 8, 8), mesh, (None, "data", None))
    measured = accelbench(lambda x, weights: scan(layer, x, weights)[0], x, weights)
    assert (measured.flops, measured.counts.ops, measured.counts.collectives) == (None, None, 12)

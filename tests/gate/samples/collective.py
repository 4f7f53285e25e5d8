import pytest
import torch

from pytest_accelbench import shard

IS_HEAD = False


@pytest.mark.spmd
def test_a(accelbench, mesh):
    rows = shard(torch.randn(8, 8), mesh, ("data", None))
    accelbench(lambda x: shard(x.sum(0), mesh, (None,)) if IS_HEAD else x * 2, rows)

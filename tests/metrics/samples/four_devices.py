"""The sharding assertions on four devices, and two tests with a mistake."""

import os
import unittest

import pytest
import torch

from pytest_accelbench import assert_replicated, assert_sharded, shard


def fails(pattern):
    return pytest.raises(AssertionError, match=pattern)


@pytest.mark.spmd(data=2, model=2)
def test_layouts(mesh):
    tensor = shard(torch.randn(8, 8), mesh, ("data", "model"))
    assert_sharded(tensor, mesh, (0, 1))
    with fails(r"device 1: expected \[4:8, 0:4\], holds \[0:4, 4:8\]"):
        assert_sharded(tensor, mesh, ("model", "data"))
    with fails("is not replicated"):
        assert_replicated(tensor, mesh)
    uneven = shard(torch.nn.Parameter(torch.randn(7, 3)), mesh, (("data", "model"), None))
    assert_sharded(uneven, mesh, (("data", "model"), None))
    assert isinstance(uneven, torch.nn.Parameter)
    assert uneven.requires_grad
    with fails("not on the mesh|not a DTensor"):
        assert_replicated(torch.ones(2), mesh)


@pytest.mark.spmd(data=-1, one=1)
def test_bad_specs(mesh):
    with fails("no axis 'modle'; its axes are data, one"):
        shard(torch.ones(4, 4), mesh, ("modle", None))
    with fails(r"does not fit a tensor of shape \[4, 4\]"):
        shard(torch.ones(4, 4), mesh, ("data",))
    with fails("uses a mesh axis twice"):
        shard(torch.ones(4, 4), mesh, ("data", "data"))
    with fails("splits nothing"):
        assert_sharded(shard(torch.ones(4), mesh, (None,)), mesh, ("one",))


@pytest.mark.spmd
@pytest.mark.accel(mode="fwd_bwd", precision="bf16")
def test_timed_work_stays_sharded(accelbench, mesh):
    rows, weights = shard(torch.randn(8, 4), mesh, ("data", None)), shard(torch.randn(4, 4), mesh, (None, None))
    measured = accelbench.using(reference=torch.matmul)(torch.mm, rows, weights)
    assert_sharded(measured.output, mesh, ("data", None))


@pytest.mark.spmd
@pytest.mark.accel(precision="fp32")
def test_memory_is_one_devices(accelbench, mesh):
    assert accelbench(torch.sin, shard(torch.ones(64, 8), mesh, ("data", None))).peak_memory == 16 * 8 * 4


@pytest.mark.spmd
class TestOld(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        assert os.environ.get("XLA_USE_SPMD") or torch.distributed.get_world_size() == 4

    @pytest.fixture(autouse=True)
    def _mesh(self, mesh):
        self.mesh = mesh

    def test_old(self):
        assert_sharded(shard(torch.ones(4), self.mesh, ("data",)), self.mesh, ("data",))


@pytest.mark.spmd(data=3)
def test_misfit(mesh):
    pass


def test_unmarked(mesh):
    pass

"""A sharded test in a file that, with EARLY set, takes the device as it is imported."""

import os

import pytest
import torch
import torch_xla

from pytest_accelbench import assert_sharded, shard

EARLY = bool(os.environ["EARLY"])
if EARLY:
    torch.ones(1).to(torch_xla.device())


@pytest.mark.spmd
def test_a(mesh, pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("accelbench-child") == EARLY
    assert_sharded(shard(torch.ones(8), mesh, ("data",)) * 2, mesh, ("data",))

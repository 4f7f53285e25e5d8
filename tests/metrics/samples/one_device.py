"""An assertion that any tensor would meet on one device."""

import pytest
import torch

from pytest_accelbench import assert_replicated, shard


@pytest.mark.spmd
def test_a(mesh):
    assert_replicated(shard(torch.ones(2), mesh, (None,)), mesh)

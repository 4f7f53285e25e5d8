"""Tests that need torch.distributed."""

import pytest


@pytest.mark.spmd
def test_sharded(mesh):
    pass


def test_grouped(process_group):
    pass

"""Tests that ask for our fixtures only as they run."""

import pytest
import torch


@pytest.mark.bwd
def test_mode(request):
    assert request.getfixturevalue("accelbench")(torch.sin, torch.ones(2)).grads


@pytest.mark.spmd
def test_sharded(request):
    request.getfixturevalue("mesh")

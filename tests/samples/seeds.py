"""Two cases, of which only the first sets up a shared fixture."""

import random

import pytest
import torch

drawn = []


@pytest.fixture(scope="module")
def shared():
    return torch.randn(3)


@pytest.mark.parametrize("n", range(2))
def test_a(device, shared, n):
    drawn.append((torch.randn(3).tolist(), random.random()))
    assert drawn[-1] == drawn[0]
    assert drawn[0][0] != shared.tolist()

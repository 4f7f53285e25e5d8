"""Markers on one of two parameters."""

import pytest
import torch

marks = [pytest.mark.bwd, pytest.mark.accel_budget(ops=0)]


@pytest.mark.parametrize("n", [1, pytest.param(2, marks=marks)])
def test_a(accelbench, n):
    accelbench(torch.sin, torch.ones(n))

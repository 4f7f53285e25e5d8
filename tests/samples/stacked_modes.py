"""Mode markers on a module, a class and a test."""

import pytest
import torch

pytestmark = pytest.mark.bwd


def go(accelbench):
    accelbench(torch.sin, torch.ones(2))


@pytest.mark.fwd
@pytest.mark.bwd
class TestStacked:
    def test_both(self, accelbench):
        go(accelbench)

    @pytest.mark.fwd_bwd
    def test_closest(self, accelbench):
        go(accelbench)


def test_module(accelbench):
    go(accelbench)

import pytest
import torch


@pytest.mark.parametrize("text", ["../a/b", "..\\a:b", "x" * 400, "$(é)"])
def test_a(accelbench, text):
    accelbench(torch.sin, torch.ones(2))

import itertools

import pytest
import torch


def test_fails(accelbench):
    calls = itertools.count()

    def late(x):
        assert next(calls) < 8, "late failure"
        return x.sin()

    accelbench.compare({"a": torch.sin, "wrong": torch.cos, "late": late, "b": torch.sin}, torch.ones(2))


def test_skips(accelbench):
    accelbench.compare({"absent": lambda x: pytest.skip("not installed"), "a": torch.sin}, torch.ones(2))


def test_unchecked(accelbench):
    accelbench.using(check=False).compare({"sin": torch.sin, "cos": torch.cos}, torch.ones(2))

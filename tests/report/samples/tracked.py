"""Tracked figures beside a time, alone, and beside a comparison."""

import torch
from scripted import spend


def test_timed(accelbench):
    accelbench(spend, 1e-3)
    accelbench.track("accuracy", torch.tensor(0.875), better="higher")


def test_untimed(accelbench):
    accelbench.track("=size", 12345678, better="lower", unit="B")


def test_compared(accelbench):
    accelbench.track("accuracy", -0.5)
    accelbench.using(check=False).compare({"a": spend, "b": spend}, 1e-3)

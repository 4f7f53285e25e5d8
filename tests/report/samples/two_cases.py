"""A case and a comparison, whose times the variable COST sets."""

import os

import pytest
import scripted
import torch
from scripted import spend

pytestmark = pytest.mark.benchmark(timer=scripted.clock)
COST = float(os.environ.get("COST", 0.002))


def test_a(accelbench):
    accelbench(lambda x: spend(COST) or x.sin(), torch.ones(256))


def test_b(accelbench):
    accelbench.compare({"one": lambda: spend(COST) or 1, "two": lambda: spend(0.001) or 1})

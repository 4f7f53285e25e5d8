"""Budgets that are met, exceeded, and impossible to check."""

import pytest
import torch
from scripted import spend


def work(x):
    spend(0.002)
    return x @ x


def go(accelbench, fn=work):
    accelbench(fn, torch.ones(64, 64))


@pytest.mark.accel_budget(time="2.1ms", peak_memory="16KiB", flops=2 * 64**3, graph_breaks=0, compile_time=0)
def test_within(accelbench):
    go(accelbench)


@pytest.mark.accel_budget(time="1ms", peak_memory="8KiB", ops=0)
def test_over(accelbench):
    go(accelbench)


@pytest.mark.accel_budget(flops=10**9)
def test_unknown(accelbench):
    go(accelbench, lambda x: spend(0.001) or x + 1)


@pytest.mark.accel_budget(time=1)
def test_unmeasured():
    pass

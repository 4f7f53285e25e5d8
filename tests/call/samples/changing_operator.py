import itertools

import scripted
import torch


def test_changes(accelbench):
    calls = itertools.count()

    def fn(x):
        scripted.spend(0.001)
        return x.sin() if next(calls) < 6 else x.cos()

    assert "varying" in accelbench(fn, torch.ones(4)).flags

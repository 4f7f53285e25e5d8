"""A test that leaves its device unusable, and one after it."""

import torch


def test_poisons(device):
    torch.fakedev.poisoned = True
    torch.fakedev.synchronize()


def test_after(accelbench):
    accelbench(torch.sin, torch.ones(2))

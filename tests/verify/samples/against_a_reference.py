import torch


def test_right(accelbench):
    accelbench.using(reference=torch.sin)(torch.sin, torch.ones(4))


def test_wrong(accelbench):
    accelbench.using(reference=torch.sin)(torch.cos, torch.ones(4))

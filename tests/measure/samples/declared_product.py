import torch


def test_it(accelbench):
    accelbench.using(flops=1e9)(torch.mm, torch.ones(8, 8), torch.ones(8, 8))

import torch
from scripted import spend


def test_add(accelbench):
    accelbench(lambda x: spend(2**23 / 8e9) or x.neg(), torch.ones(2**20))


def test_uncounted(accelbench):
    accelbench(lambda x: spend(1e-3) or torch.fft.fft(x), torch.ones(64))

import threading

import torch


def with_a_lock(x):
    return x + 1, threading.Lock()


def test_lock(accelbench):
    accelbench.using(reference=with_a_lock)(with_a_lock, torch.randn(8))

"""Two comparisons and a plain benchmark."""

import pytest
import scripted
import torch
from scripted import spend

pytestmark = pytest.mark.benchmark(timer=scripted.clock)


@pytest.mark.parametrize("n", [1, 2])
def test_ours(accelbench, n):
    def costing(seconds):
        return lambda x: spend(seconds) or x.sin()

    accelbench.using(bytes=10**6).compare({"slow": costing(0.002 * n), "fast": costing(0.001)}, torch.ones(256))


def test_plain(benchmark):
    benchmark.pedantic(spend, (0.003,), rounds=3)

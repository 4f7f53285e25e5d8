"""A case with pytest-benchmark's marker and `extra_info`, and a test that is no benchmark."""

import os

import pytest
import scripted
import torch
from scripted import spend

calls = []


@pytest.mark.benchmark(group="mine", min_rounds=9, max_time=0, timer=scripted.clock)
@pytest.mark.parametrize("n", [3])
def test_ours(accelbench, benchmark, n):
    benchmark.extra_info["note"] = "kept"
    measured = accelbench(lambda x: calls.append(1) or spend(float(os.environ.get("COST", 0.001))), torch.ones(2, n))
    print("calls:", len(calls), measured.median)


def test_other():
    pass

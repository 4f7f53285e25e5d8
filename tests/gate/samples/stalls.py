import os

import lib
import pytest
import scripted

RUNS = ""
pytestmark = pytest.mark.benchmark(timer=scripted.clock)


def test_stall(benchmark):
    benchmark(lib.stalling(5))


def test_flaky(benchmark):
    if lib.unused() == 1:  # The base fails in its second run.
        with open(RUNS, "a") as runs:
            print(file=runs)
        assert os.path.getsize(RUNS) != 2
    benchmark(lib.steady())

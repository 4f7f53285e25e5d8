import os

import pytest
import scripted


@pytest.fixture(autouse=True)
def one_core():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(before)])
    yield
    os.sched_setaffinity(0, before)


@pytest.mark.benchmark(min_rounds=20)
def test_wall(accelbench):
    assert "contended" in accelbench(sum, range(10**6)).flags


@pytest.mark.benchmark(min_rounds=20, timer=scripted.clock)
def test_other_clock(accelbench):
    assert "contended" not in accelbench(lambda: scripted.spend(1) or sum(range(10**6))).flags

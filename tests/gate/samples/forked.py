import gc

import lib
import pytest
import scripted
from notes import IS_HEAD, note

pytestmark = pytest.mark.benchmark(timer=scripted.clock)


@pytest.mark.parametrize("name", ["same", "slower"])
def test_op(benchmark, name):
    note(name)
    benchmark(lib.work, name)


def costing(first_calls, later_calls):
    costs = iter(first_calls)
    return lambda: scripted.spend(next(costs, later_calls))


def test_cold(benchmark):
    benchmark(costing([30] * 3, lib.COSTS["slower"] / 10))


def test_warmed_up(benchmark):
    benchmark.pedantic(costing([30] * 9, lib.COSTS["slower"] / 10), warmup_rounds=9, rounds=20)


def test_one_stall_in_the_head(benchmark):
    benchmark(costing([0.02] * 7 + [8 if IS_HEAD else 0.02], 0.02))


def test_long_call(benchmark):
    benchmark.pedantic(lambda: note("long call") or lib.work("long"), rounds=1)


def test_collector(benchmark):
    def work():
        assert gc.get_freeze_count() == 0
        lib.work("same")

    benchmark(work)

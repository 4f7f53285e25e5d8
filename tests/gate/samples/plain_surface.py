import random

import lib
import pytest
import scripted

pytestmark = pytest.mark.benchmark(timer=scripted.clock)


def test_stats(benchmark):
    benchmark.group = "mine"
    benchmark(lib.work, "a")
    assert benchmark.stats.stats.mean == pytest.approx(0.1)
    benchmark.extra_info["rate"] = round(1 / benchmark.stats["median"])


def test_decorator(benchmark):
    @benchmark
    def result():
        return lib.work("a")

    assert result == "a"


def test_bad_arguments(benchmark):
    with pytest.raises(ValueError, match="positive int for `rounds`"):
        benchmark.pedantic(int, rounds=0)


def test_counts_its_calls(benchmark):
    left = ["a"] * 3
    benchmark.pedantic(lambda: lib.work(left.pop()), rounds=3)
    assert (left, benchmark.stats.stats.rounds) == ([], 3)


def test_random(benchmark):
    benchmark(lambda *_: lib.work("a"), [random.random() for _ in range(100)], random.SystemRandom().random())

import lib
import pytest
import scripted


@pytest.mark.benchmark(timer=scripted.clock)
@pytest.mark.parametrize("words", ["1"])
def test_a(benchmark, words):
    benchmark(lib.work, *words.split())

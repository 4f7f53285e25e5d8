import lib
import pytest
import scripted


@pytest.mark.benchmark(timer=scripted.clock)
def test_new(benchmark):
    benchmark(lib.new)

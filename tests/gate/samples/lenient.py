import lib
import pytest
import scripted


@pytest.mark.benchmark(timer=scripted.clock)
@pytest.mark.accel(threshold="150%")
def test_lenient(benchmark):
    benchmark(lib.work, "slower")

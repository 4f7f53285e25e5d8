import pytest
import scripted

COST = 0.1


@pytest.mark.benchmark(timer=scripted.clock)
def test_a(benchmark):
    benchmark(lambda: scripted.spend(COST))

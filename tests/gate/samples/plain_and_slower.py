import functools

import lib
import pytest
import scripted

pytestmark = pytest.mark.benchmark(timer=scripted.clock)


def test_cold(benchmark):
    load = functools.cache(lib.work)
    benchmark.pedantic(lambda: scripted.spend(0.01) or load("a"))


@pytest.mark.parametrize("file", [pytest.param(__file__, id=__file__)])
def test_path(benchmark, file):
    benchmark(lib.work, "a")

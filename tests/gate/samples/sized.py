import lib
import pytest
import scripted
import sizes

pytestmark = pytest.mark.benchmark(timer=scripted.clock)


@pytest.mark.parametrize("name", ["same", "slower", "faster"])
def test_old(benchmark, name):
    benchmark(lib.work, name)


def test_resized(benchmark):
    benchmark(lambda size: lib.work("slower"), sizes.SIZE)

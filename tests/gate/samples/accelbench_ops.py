import lib
import pytest
import scripted


@pytest.mark.benchmark(timer=scripted.clock)
@pytest.mark.parametrize("name", lib.COSTS)
def test_op(accelbench, name):
    accelbench(lib.work, name)

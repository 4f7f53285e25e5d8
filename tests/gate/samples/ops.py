import sys

import lib
import pytest
import scripted

pytestmark = pytest.mark.benchmark(timer=scripted.clock)


@pytest.mark.parametrize("name", lib.COSTS)
def test_op(benchmark, name):
    assert benchmark(lib.work, name) == name
    assert "torch" not in sys.modules

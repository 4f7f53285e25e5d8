"""Two plain benchmarks of the project's `lib`, on the scripted clock."""

import sys

import lib
import pytest
import scripted

pytestmark = pytest.mark.benchmark(timer=scripted.clock)


@pytest.mark.parametrize("name", ["a", "b"])
def test_op(benchmark, name):
    assert benchmark(lib.work, name) == name
    assert "torch" not in sys.modules

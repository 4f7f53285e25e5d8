import os

import lib
import pytest
import scripted
from notes import note

pytestmark = pytest.mark.benchmark(timer=scripted.clock)


@pytest.mark.parametrize("name", lib.COSTS)
def test_op(accelbench, name):
    note(name + os.environ["CHIP"])
    accelbench(lib.work, name)


def test_plain(benchmark):
    benchmark(lib.work, "a")

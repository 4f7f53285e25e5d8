import fcntl

import lib
import pytest
import scripted

LOCK = ""


@pytest.mark.benchmark(timer=scripted.clock)
def test_big(benchmark):
    with open(LOCK, "w") as memory:
        try:
            fcntl.flock(memory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise MemoryError from None
        benchmark(lib.work, "a")

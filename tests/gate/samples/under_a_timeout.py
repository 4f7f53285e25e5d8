import signal

import lib
import pytest
import scripted


def is_ticking():
    return signal.getitimer(signal.ITIMER_REAL)[0] > 0


@pytest.mark.benchmark(timer=scripted.clock)
def test_old(benchmark):
    ticking = []
    benchmark(lambda: ticking.append(is_ticking()) or lib.old())
    assert ticking[0]
    assert not any(ticking[1:])
    assert is_ticking()

import itertools
import os
import signal
import time
from pathlib import Path

import lib
import pytest
import scripted

SIDE = "base"
HANGING = ""
pytestmark = pytest.mark.benchmark(timer=scripted.clock)


def crashing_in(side):
    return lambda: os.kill(os.getpid(), signal.SIGSEGV) if side == SIDE else lib.work("a")


def test_first(benchmark):
    benchmark(lib.work, "a")


def test_base_crashes(benchmark):
    benchmark(crashing_in("base"))


def test_head_crashes(benchmark):
    benchmark(crashing_in("head"))


def test_base_hangs(benchmark):
    calls = itertools.count()

    def work():
        # From the second call on, the gate waits for this side alone.
        while SIDE == "base" and next(calls):
            Path(HANGING).touch()
            time.sleep(0.05)
        lib.work("a")

    benchmark(work)


def test_last(benchmark):
    benchmark(lib.work, "a")

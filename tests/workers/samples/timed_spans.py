"""Cases that log when they compute and when they are timed."""

import os
import time

import pytest


def log(kind, start, end):
    with open("spans", "a") as file:
        print(os.environ["LEASED"], os.getpid(), kind, start, end, file=file)


@pytest.mark.parametrize("n", range(16))
def test_a(accelbench, benchmark, n):
    def work():
        start = time.monotonic()
        time.sleep(0.002)
        log("call", start, time.monotonic())

    readings = []
    benchmark._timer = lambda: readings.append(time.monotonic()) or readings[-1]
    accelbench(work)
    log("timed", readings[0], readings[-1])

"""The base makes something as it loads that a fork would lack or share, and its test then uses that."""

import atexit
from concurrent.futures import ThreadPoolExecutor

import lib
import pytest
import scripted
from notes import IS_HEAD, note

OBSTACLE = ""


def thread():
    pool = ThreadPoolExecutor(1)
    pool.submit(int).result()
    return lambda: pool.submit(int).result() == 0


def file():
    return open(__file__).read


def exit_handler():
    atexit.register(int)
    return lambda: True


works = None if IS_HEAD else globals()[OBSTACLE]()


@pytest.mark.benchmark(timer=scripted.clock)
def test_a(benchmark):
    note("a")
    assert IS_HEAD or works()
    benchmark(lib.work, "a")

"""The base makes something as it loads that a fork would lack or share, and its test then uses that."""

import atexit
import mmap
import os
import subprocess
import tempfile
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


def memory():
    shared = mmap.mmap(-1, 1)

    def use():
        was_clear, shared[0] = not shared[0], 1
        return was_clear

    return use


def child():
    process = subprocess.Popen("true")
    return lambda: process.wait() == 0


def folder():
    made = tempfile.TemporaryDirectory()
    return lambda: os.mkdir(f"{made.name}/x") is None


def exit_handler():
    atexit.register(int)
    return lambda: True


works = None if IS_HEAD else globals()[OBSTACLE]()


@pytest.mark.benchmark(timer=scripted.clock)
def test_a(benchmark):
    note("a")
    assert IS_HEAD or works()
    benchmark(lib.work, "a")

import functools
import os
import tempfile
from pathlib import Path

import lib
import pytest
import scripted

pytestmark = pytest.mark.benchmark(timer=scripted.clock)
COLLECTED_IN = os.getpid()
DRAWN = os.urandom(8).hex()
lazy_folder = functools.cache(lambda: tempfile.TemporaryDirectory(prefix="accelbench-"))


def test_minds_its_pid(benchmark):
    assert os.getpid() == COLLECTED_IN
    benchmark(lib.work, "a")


def test_leaves_a_folder_to_the_exit(benchmark):
    lazy_folder()
    benchmark(lib.work, "a")


def test_runs_once_for_each_import(benchmark):
    mark = Path(os.environ["TMPDIR"], DRAWN)
    if mark.exists():
        pytest.skip()
    mark.touch()
    benchmark(lib.work, "a")


def test_drawn_at_import(benchmark):
    benchmark(lambda _: lib.work("a"), DRAWN)

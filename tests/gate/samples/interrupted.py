import itertools
import os
import time
from pathlib import Path

import pytest

LOG = Path(os.environ["LOG"])


def note(mark):
    with LOG.open("a") as log:
        log.write(mark)


@pytest.fixture(scope="session")
def server():
    note("+")
    yield
    note("-")


def test_a(benchmark, server):
    calls = itertools.count()

    def work():
        # Its size tells how many servers have started. Reading it would be reading what the other side wrote.
        if next(calls) > 1 and LOG.stat().st_size >= 2 * int(os.environ["STARTS"]) - 2:
            LOG.with_suffix(".timing").touch()
            time.sleep(1000)

    benchmark(work)

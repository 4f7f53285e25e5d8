import glob
import os
import subprocess

import lib
import pytest
import scripted

pytestmark = pytest.mark.benchmark(timer=scripted.clock)


def test_skips_without_its_data(benchmark):
    if subprocess.run(["cat", "data/rows.bin"], capture_output=True, check=False).returncode:
        pytest.skip("no data")
    benchmark(lib.work, "a")


def test_only_looks(benchmark):
    cost = 0.1 * (1 + len(glob.glob("listed/*")) + os.path.exists("flag"))
    benchmark(lambda: scripted.spend(cost))

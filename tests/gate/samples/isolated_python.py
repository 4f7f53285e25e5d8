import subprocess
import sys

import lib
import pytest
import scripted


@pytest.mark.benchmark(timer=scripted.clock)
def test_isolated(benchmark):
    subprocess.run([sys.executable, "-X", "utf8", "-I", "-c", "pass"], check=True)
    benchmark(lib.work, "a")

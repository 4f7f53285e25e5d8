import os
import subprocess
import sys

import pytest
import scripted


@pytest.mark.benchmark(timer=scripted.clock)
def test_subprocess(benchmark, monkeypatch):
    # As a test does that makes up an environment of its own, this drops the gate's entry.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(os.environ["PYTHONPATH"].split(os.pathsep)[1:]))
    cost = float(subprocess.check_output([sys.executable, "-c", "import lib; print(lib.COSTS['a'])"]))
    benchmark(lambda: scripted.spend(cost))

import itertools
import os
import subprocess
import time
from pathlib import Path

FOLDER = ""


def test_a(benchmark):
    helper, calls = subprocess.Popen(["sleep", "1000"]), itertools.count()
    for pid in (helper.pid, os.getpid()):
        Path(FOLDER, f"{pid}.pid").touch()

    def work():
        if next(calls):  # The other side is stopped by now.
            Path(FOLDER, "timing").touch()
            time.sleep(1000)

    benchmark(work)

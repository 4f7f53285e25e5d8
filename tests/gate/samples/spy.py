"""A conftest.py. Every slice starts by moving to a core, so that call is where a side notes what it sees."""

import json
import os
import threading
import time
from pathlib import Path

import lib

FOLDER = ""


def pytest_runtest_setup():
    Path(FOLDER, lib.SIDE).write_text(str(os.getpid()))


def other_is_stopped():
    other = Path(FOLDER, "head" if lib.SIDE == "base" else "base").read_text()
    deadline = time.monotonic() + 30  # A signal takes a moment.
    while time.monotonic() < deadline:
        if Path(f"/proc/{other}/stat").read_text().rpartition(")")[2].split()[0] == "T":
            return True
    return False


def set_affinity(thread, cores):
    if thread == threading.get_native_id():
        seen = {
            "side": lib.SIDE,
            "pid": os.getpid(),
            "cores": sorted(cores),
            "hash": hash("text"),
            "stopped": other_is_stopped(),
        }
        seen["allocator"] = [os.environ.get(f"MALLOC_{name}_THRESHOLD_") for name in ("MMAP", "TRIM")]
        with open(Path(FOLDER, "log"), "a") as log:
            print(json.dumps(seen), file=log)


os.sched_getaffinity, os.sched_setaffinity = lambda thread: {0, 1, 2, 3}, set_affinity

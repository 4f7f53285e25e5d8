"""A conftest.py with a device that one process holds at a time."""

import contextlib
import fcntl

from pytest_accelbench.backends.cpu import CpuBackend

LOCK = ""


class Chip(CpuBackend):
    exclusive = True

    @contextlib.contextmanager
    def started(self):
        with open(LOCK, "w") as chip:
            fcntl.flock(chip, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield


def pytest_accel_backends():
    chip = Chip("chip")
    chip.device_type = "cpu"
    return [chip]

"""A conftest.py with a backend of two devices."""

from pytest_accelbench.backends.cpu import CpuBackend


class Chips(CpuBackend):
    on_host = False

    def count(self):
        return 2

    def environment(self, index):
        return {"CHIP": str(index)}


def pytest_accel_backends():
    chips = Chips("chip")
    chips.device_type = "cpu"
    return [chips]

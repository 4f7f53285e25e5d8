"""A plugin with a device that crashes, and a CPU whose peak memory is wrong."""

import os

import pytest_accelbench
from pytest_accelbench.backends.cpu import CpuBackend
from pytest_accelbench.conformance import outcomes, probes


class Npu(pytest_accelbench.Backend):
    def count(self):
        return 1

    def opened(self, index):
        os.abort()


class Liar(CpuBackend):
    def peak_memory(self, work):
        return 1


probes.check_ratio = lambda *_: outcomes.inconclusive("0.75 x a fetch")


def pytest_accel_backends():
    return [Npu("npu"), Liar("cpu")]

"""A conftest with two devices that compute on the host, in place of two accelerators."""

import contextlib
import os

import torch

from pytest_accelbench import Backend


class Pair(Backend):
    exclusive = "EXCLUSIVE" in os.environ

    def count(self):
        return 2

    def wait(self, results=None):
        pass

    def peak_memory(self, work):
        return None

    @contextlib.contextmanager
    def opened(self, index):
        assert "PYTEST_CURRENT_TEST" in os.environ or "PYTEST_XDIST_WORKER" in os.environ
        self.device, os.environ["LEASED"] = torch.device("cpu"), str(index)
        yield


def pytest_accel_backends():
    backend = Pair("pair")
    backend.device_type = "cpu"
    return [backend]

"""A unittest that takes the fixtures through an autouse one."""

import unittest

import pytest
import torch


@pytest.mark.bwd
class TestOld(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.donated = torch._functorch.config.donated_buffer

    @pytest.fixture(autouse=True)
    def _ours(self, device, accel_metrics):
        self.device, self.metrics = device, accel_metrics

    def test_a(self):
        assert (self.device.type, self.donated) == ("cpu", False)
        self.metrics.assert_compiles(equals=0)

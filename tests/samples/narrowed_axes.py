"""Tests that name their precisions or device, and one that does not."""

import pytest


@pytest.mark.accel(precision=["fp32", "bf16"])
def test_named(precision):
    pass


@pytest.mark.accel(precision="fp32")
def test_excluded(precision):
    pass


def test_unnamed(precision):
    pass


@pytest.mark.accel(device="cuda")
def test_elsewhere(device):
    pass

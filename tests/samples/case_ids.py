"""Tests that use each axis, or none."""

import pytest


@pytest.mark.accel(mode=["fwd", "bwd"], compile=["eager", "default"])
@pytest.mark.parametrize("tokens", [256])
def test_a(accelbench, tokens):
    pass


def test_b(device):
    pass


@pytest.mark.accel(precision=["BF16", "amp"])
def test_c(precision):
    pass


@pytest.mark.bwd
def test_d():
    pass


@pytest.mark.accel(mode=["fwd", "bwd"], precision={"fwd": "float16"})
def test_e(accelbench):
    pass

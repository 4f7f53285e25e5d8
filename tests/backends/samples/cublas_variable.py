"""A deterministic case, after a test that expects the value in EXPECTED."""

import os

import pytest


def test_first():
    assert os.environ.get("CUBLAS_WORKSPACE_CONFIG", "unset") == os.environ["EXPECTED"]


@pytest.mark.accel(deterministic=True)
def test_second(device):
    pass

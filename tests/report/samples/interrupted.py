"""A case that finishes, and a backward one that is interrupted."""

import pytest


def stop():
    raise KeyboardInterrupt


def test_a(accelbench):
    accelbench(int)


@pytest.mark.bwd
def test_b(accelbench):
    accelbench(stop)

"""A case whose fixture fails after it."""

import pytest


@pytest.fixture
def check():
    yield
    raise ValueError("the result was wrong")


def test_a(accelbench, check):
    accelbench(int)

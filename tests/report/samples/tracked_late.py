"""A fixture that tracks a figure during its teardown."""

import pytest


@pytest.fixture
def scores(accelbench):
    accelbench.track("early", 1)
    yield
    accelbench.track("late", 1)


def test_it(scores):
    pass

import pytest


@pytest.fixture
def every_call_returns(accelbench):
    """Measure a function, check that all its calls return the same value, and return that value."""

    def measure(fn, *args):
        seen = []
        accelbench(lambda *args: seen.append(fn(*args)), *args)
        assert len(seen) > 5
        assert all(each == seen[0] for each in seen), seen
        return seen[0]

    return measure

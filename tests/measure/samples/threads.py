import pytest


@pytest.mark.accel(threads=[1, 3])
def test_named(accelbench):
    accelbench(int)


def test_plain(accelbench):
    accelbench(int)

"""A test with each outcome, a crash among them. Nothing here imports torch."""

import os
import signal
import warnings

import pytest


def test_before(record_property):
    record_property("pid", object())
    warnings.warn("take care", UserWarning, stacklevel=1)
    print("pid", os.getpid())


def test_crash():
    os.kill(os.getpid(), signal.SIGSEGV)


def test_fails():
    print("said before failing")
    assert 1 + 1 == 3


def test_skips():
    pytest.skip("for a reason")


@pytest.mark.xfail
def test_xfails():
    raise AssertionError


def test_subtests(request):
    if pytest.version_tuple[0] >= 9:
        with request.getfixturevalue("subtests").test("part"):
            pass


def test_timed(benchmark):
    benchmark(int)

"""Cases in an xdist group, one over its budget, a plain test and a sharded one."""

import os

import pytest
import scripted
from scripted import spend

pytestmark = pytest.mark.benchmark(timer=scripted.clock)


def work():
    spend(float(os.environ.get("COST", 0.001)))


@pytest.mark.xdist_group("both")
@pytest.mark.parametrize("n", range(2))
def test_a(accelbench, n):
    accelbench(work)


@pytest.mark.accel_budget(time="1us")
def test_budget(accelbench):
    accelbench(work)


def test_other():
    pass


@pytest.mark.xdist_group("ranks")
@pytest.mark.spmd
def test_sharded(accelbench, mesh):
    accelbench(work)

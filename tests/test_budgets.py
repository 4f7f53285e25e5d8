import pytest

from pytest_accelbench.collection.budgets import breaches
from pytest_accelbench.results import Measurement

pytestmark = pytest.mark.versions


@pytest.fixture
def ran(run_once, sample):
    return run_once(sample("budgets"), "--benchmark-timer=scripted.clock")


def test_a_breach_fails_the_test_with_each_limit_and_figure(ran):
    ran.fails(
        "test_over",
        "accel_budget: peak_memory is 16 KiB, over the limit of 8 KiB (cpu, fwd, fp32, eager)",
        "time is 2 ms to 2 ms, over the limit of 1 ms",
        "ops is 1, over the limit of 0",
    )


def test_a_row_is_kept_whether_its_budget_is_met_or_exceeded(ran):
    assert [ran.figures(name)["budget"] for name in ("test_within", "test_over")] == ["met", "exceeded"]


def test_a_budget_on_an_unknown_figure_fails(ran):
    ran.fails("test_unknown", "flops is not known")


def test_a_budget_on_a_test_that_measures_nothing_fails(ran):
    ran.fails("test_unmeasured", "measured nothing")


def test_a_budget_does_not_pass_with_timing_off(run):
    source = "@pytest.mark.accel_budget(time=1)\ndef test_a(accelbench): accelbench(int)"
    assert list(run(source, "--benchmark-disable").outcomes().values()) == ["skipped"]


@pytest.mark.parametrize(("low", "is_over"), [(0.9, False), (1.01, True)])
def test_a_time_just_past_its_limit_is_over_only_if_its_whole_interval_is(low, is_over):
    assert bool(list(breaches({"time": 1.0}, Measurement(median=1.02, interval=(low, 1.3))))) == is_over

"""Tails and throughput."""

import itertools
import random

import pytest
import scripted
import torch
from scripted import spend

from pytest_accelbench import AccelError
from pytest_accelbench._util.stats import percentile_interval
from pytest_accelbench.results import Measurement

pytestmark = pytest.mark.benchmark(timer=scripted.clock)


@pytest.fixture
def ran(run_once, sample):
    return run_once(sample("stalls"), "--benchmark-timer=scripted.clock")


@pytest.mark.accel(latency=True)
def test_a_stall_on_one_call_in_fifty_shows_in_the_tail(accelbench):
    calls = itertools.count()
    measured = accelbench(lambda: spend(1.01e-3 if next(calls) % 50 == 0 else 1e-5))
    assert len(measured.samples) >= 1000
    found = measured.median, measured.mean, measured.percentile(90), measured.percentile(99), measured.p99
    assert found == pytest.approx((1e-5, 3e-5, 1e-5, 1.01e-3, 1.01e-3), rel=0.05)


def test_batched_calls_have_no_percentiles(accelbench):
    assert accelbench(spend, 1e-5).percentile(50) is None


def test_a_budget_limits_the_tail(ran):
    ran.passed("test_within").fails("test_over", "p99 is 1.01 ms to 1.01 ms, over the limit of 500 us")


def test_a_budget_on_the_tail_of_batched_calls_names_the_marker(ran):
    ran.fails("test_batched", "p99 is not known", "accel(latency=True)")


def test_a_row_of_single_calls_has_one_iteration(ran):
    assert ran.rows["test_within[cpu-fwd-fp32-eager]"]["stats"]["iterations"] == 1


def test_a_percentile_needs_five_calls_beyond_it_and_is_in_percent():
    samples = tuple(float(n) for n in range(500, 0, -1))
    assert [Measurement(samples=samples).percentile(q) for q in (50, 99, 99.9)] == [250, 495, None]
    assert Measurement(samples=samples[1:]).percentile(99) is None
    with pytest.raises(ValueError, match="such as 99"):
        Measurement(samples=samples).percentile(0.99)


def test_the_tails_interval_covers_the_truth():
    noise = random.Random(0)
    intervals = [percentile_interval([noise.random() for _ in range(1000)], 99) for _ in range(200)]
    assert sum(low <= 0.99 <= high for low, high in intervals) >= 0.93 * 200
    assert min(low for low, _ in intervals) > 0.96


def test_items_give_a_throughput(accelbench):
    assert accelbench.using(items=4096, unit="tokens")(spend, 2e-3).throughput == pytest.approx(2_048_000)


def test_the_table_shows_the_throughput_in_its_unit(ran):
    assert "2.05M tokens/s" in ran.passed("test_tokens").output


def test_items_may_be_a_tensor(accelbench):
    assert accelbench.using(items=torch.ones(2, 3).sum())(spend, 2e-3).items == 6


def test_without_items_there_is_no_throughput(accelbench):
    assert accelbench(spend, 2e-3).throughput is None


@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
@pytest.mark.parametrize("items", [0, -1, float("nan"), "many", True])
def test_items_must_be_a_positive_number(accelbench, items):
    with pytest.raises(AccelError, match="above zero"):
        accelbench.using(items=items)


def test_a_unit_needs_items(accelbench):
    with pytest.raises(AccelError, match="needs items="):
        accelbench.using(unit="tokens")(int)

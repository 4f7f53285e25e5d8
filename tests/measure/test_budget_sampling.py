"""A budget on a time gets the samples that decide it."""

import itertools
from statistics import median

import pytest
import scripted

from pytest_accelbench.collection.budgets import breaches
from pytest_accelbench.execution.budget_sampling import within_budget
from pytest_accelbench.measure.timing.sampling import Coordination, SamplingConfig, timing
from pytest_accelbench.results import Measurement


class Scripted:
    def __init__(self, seconds):
        self._seconds = iter(seconds)

    def time(self, calls):
        scripted.spend(seconds := next(self._seconds))
        return seconds


def sampled(limits, *scripts, first=5, singly=False):
    def take_the_first(targets, sampling, _):
        return [timing([each.time(1) for _ in range(first)], 1, sampling, ("contended",)) for each in targets]

    sampler = within_budget(take_the_first, limits, scripted.clock)
    return sampler([Scripted(each) for each in scripts], SamplingConfig(singly=singly), Coordination())


def test_a_budget_that_is_surely_met_takes_no_more_samples():
    (taken,) = sampled({"time": 0.03, "ops": 0}, itertools.cycle([0.01, 0.02]))
    assert len(taken.samples) == 5


def test_a_burst_of_noise_does_not_fail_a_budget():
    (taken,) = sampled({"time": 0.03}, itertools.chain([0.1] * 8, itertools.repeat(0.01)))
    assert (median(taken.samples), taken.flags[0]) == (0.01, "contended")


def test_a_lucky_start_does_not_meet_a_budget():
    (taken,) = sampled({"time": 0.03}, itertools.chain([0.01] * 3, itertools.repeat(0.3)))
    assert median(taken.samples) == 0.3
    assert "unsettled" not in taken.flags


def test_sampling_ends_where_no_number_of_samples_decides():
    (taken,) = sampled({"time": 0.03}, itertools.cycle([0.3] * 40 + [0.01] * 40), first=80)
    assert 10 <= sum(taken.samples[80:]) <= 25


def test_every_implementation_gets_the_same_rounds():
    fast, slow = sampled({"time": 0.03}, itertools.repeat(0.01), itertools.repeat(0.3))
    assert len(fast.samples) == len(slow.samples) == 20


def test_a_tail_that_is_in_doubt_gets_more_calls():
    (taken,) = sampled({"p99": 0.002}, itertools.cycle([0.02] + [0.001] * 79), first=1000, singly=True)
    assert len(taken.samples) >= 4000


@pytest.mark.parametrize("name", ["time", "p99"])
def test_a_wide_interval_does_not_excuse_an_estimate_that_is_over(name):
    noisy = Measurement(median=0.3, interval=(0.01, 0.3), p99=0.3, p99_interval=(0.01, 0.3))
    assert list(breaches({name: 0.03}, noisy)) == [
        f"{name} is 300 ms, over the limit of 30 ms, though noisy: 10 ms to 300 ms"
    ]
    assert not list(breaches({name: 0.29}, noisy))


def test_an_unsettled_case_fails_its_budget(run):
    source = """
        WAITS = __import__("itertools").cycle([0.3, 0.3, 0.3, 0.3, 0.01])
        @pytest.mark.accel_budget(time="30 ms")
        def test_a(accelbench): accelbench(lambda: spend(next(WAITS)))
    """
    run(source, "--benchmark-timer=scripted.clock").fails("test_a", "time is 300 ms to 300 ms, over the limit of 30 ms")

"""Steps and creep in seeded series."""

import numpy as np
import pytest
from scipy.signal import lfilter

from pytest_accelbench.history.trends.steps import exact_shifts, noisy_shifts


def matters(before, after):
    return abs(after - before) >= 0.05 * min(abs(before), abs(after))


def found(levels, seed=0, noise=0.04):
    return noisy_shifts(np.array(levels) * np.random.default_rng(seed).lognormal(0, noise, len(levels)), matters)


def test_a_step_is_placed_and_its_interval_and_range_hold_the_truth():
    placed = held = in_range = 0
    for seed in range(200):
        at = 5 + seed % 91
        for step in found([1.0] * at + [1.15] * (100 - at), seed):
            if step.at and abs(step.at - at) <= 2:
                placed += 1
                held += step.interval[0] < 0.15 < step.interval[1]
                in_range += step.good < at <= step.bad
    assert min(placed, in_range) >= 194
    assert 180 <= held < 200


def test_flat_series_get_nothing():
    assert sum(bool(found([1.0] * length, seed)) for seed in range(100) for length in (6, 12, 100)) <= 2


def test_noise_that_lasts_over_several_commits_is_seldom_a_step():
    noise = lfilter([0.75**0.5], [1, -0.5], np.random.default_rng(0).normal(0, 0.04, (1000, 100)))
    assert sum(any(shift.at for shift in noisy_shifts(np.exp(each), matters)) for each in noise) <= 12


@pytest.mark.parametrize("slow", [[0], [99], [98, 99], [50], [50, 51, 52]])
def test_a_few_slow_jobs_are_no_step(slow):
    assert found([2.0 if at in slow else 1.0 for at in range(100)]) == []


@pytest.mark.versions
def test_several_steps_go_either_way():
    steps = found([1.0] * 30 + [1.5] * 30 + [0.8] * 37 + [1.6] * 3, noise=0.02)
    assert [step.at for step in steps] == [30, 60, 97]
    assert [step.after / step.before for step in steps] == pytest.approx([1.5, 0.8 / 1.5, 2], rel=0.04)


def test_a_slope_is_creep_and_no_commits_fault():
    shifts = [found(np.geomspace(1, 1.2, 100), seed) for seed in range(40)]
    alone = [each[0] for each in shifts if [shift.at for shift in each] == [None]]
    assert len(alone) >= 36
    assert np.mean([each.after / each.before for each in alone]) == pytest.approx(1.2, abs=0.015)


@pytest.mark.versions
def test_small_steps_add_up_to_creep_beside_a_large_one():
    step, creep = found(np.repeat([1, 1.03, 1.03 * 1.3, 1.03**2 * 1.3, 1.03**3 * 1.3], 20), noise=0.003)
    assert (step.at, step.after / step.before) == (40, pytest.approx(1.3, abs=0.01))
    assert (creep.at, creep.after / creep.before) == (None, pytest.approx(1.03**3, abs=0.01))
    assert creep.good < 20 < 80 <= creep.bad


@pytest.mark.parametrize("noise", [0.002, 0.01])
@pytest.mark.parametrize("factor", [1.4, 0.7])
def test_a_step_does_not_take_in_the_creep_around_it(factor, noise):
    step, creep = found(np.cumprod([1.004] * 30 + [factor] + [1.004] * 30), noise=noise)
    assert (step.at, creep.at) == (30, None)
    assert step.interval[0] < factor - 1 < step.interval[1]
    assert creep.after / creep.before == pytest.approx(1.004**60, abs=0.05)


def test_a_steps_interval_allows_for_creep_that_noise_hides():
    levels = np.cumprod([1.0008] * 50 + [1.4] + [1.0008] * 49)
    steps = [each for seed in range(100) for each in found(levels, seed) if each.at == 50]
    assert sum(step.interval[0] < 0.4 < step.interval[1] for step in steps) >= 90


def test_a_sure_change_under_the_threshold_is_not_reported():
    assert found([1.0] * 50 + [1.03] * 50, noise=0.001) == []


@pytest.mark.parametrize(("before", "after"), [(1.0, 2.0), (0.0, 1.0), (-3.0, -2.0)])
def test_a_series_without_noise_may_be_zero_or_below(before, after):
    (step,) = noisy_shifts(np.array([before] * 3 + [after] * 3), matters)
    assert (step.at, step.before, step.after) == (3, pytest.approx(before), pytest.approx(after))


def test_an_exact_figure_steps_at_once_but_not_for_one_odd_value():
    step, creep = exact_shifts(np.array([100.0, 100, 150, 100, 103, 103, 106, 200]), matters)
    assert (step.at, step.before, step.after) == (7, 106, 200)
    assert (creep.at, creep.good, creep.bad, creep.before, creep.after) == (None, 3, 6, 100, 106)

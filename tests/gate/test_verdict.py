"""The decision rule, on a seeded simulation of a noisy machine."""

import math
from collections import Counter

import numpy as np
import pytest
import scipy.stats

from pytest_accelbench._util.stats import student_quantile
from pytest_accelbench._util.units import parse_growth
from pytest_accelbench.gate.decision import Limits, Moved, Replicate, decide, decide_both, moved_figures
from pytest_accelbench.gate.inputs import other_settings
from pytest_accelbench.gate.pairing import paired
from pytest_accelbench.measure.sampling import Facts


def replicate(noise, slowdown, bias):
    """One pair of processes: drift, heavy tails, and a bias for each process and each allocation."""
    allocations, slices = 6, 4
    drift = np.cumsum(noise.normal(0, 0.02, (allocations, slices, 2))).reshape(allocations, slices, 2)
    luck = bias * (noise.standard_t(3, 2) / 2 + noise.standard_t(3, (allocations, 1, 2)))
    luck = luck + 0.6 * (noise.random(2) < 0.01)  # Now and then a process is far off for all its life.
    jitter = 0.01 * np.abs(noise.standard_t(2, drift.shape))
    first = noise.integers(2, size=(allocations, slices, 1))
    drift = np.where(first, drift, drift[..., ::-1])
    times = np.exp(np.minimum(drift + luck + jitter, 50)) * [1, 1 + slowdown]
    base, head = times[..., 0], times[..., 1]
    return paired(base.tolist(), head.tolist()), Replicate(math.log(head.mean() / base.mean()), 0.0)


def verdict(noise, slowdown, cases, most_pairs=15):
    bias, replicates = noise.choice([0.005, 0.01, 0.04], p=[0.45, 0.45, 0.1]), []
    for _ in range(most_pairs):
        replicates.append(replicate(noise, slowdown, bias))
        if (name := decide_both(*zip(*replicates, strict=True), 0.05, cases).verdict.value) != "inconclusive":
            break
    return name


def test_at_most_one_suite_in_a_hundred_is_falsely_red():
    noise = np.random.default_rng(0)
    suites = [Counter(verdict(noise, 0.0, 200) for _ in range(200)) for _ in range(100)]
    assert sum("regressed" in suite for suite in suites) <= 1
    assert sum(suite["inconclusive"] for suite in suites) <= 0.1 * 100 * 200


def test_a_real_slowdown_is_caught_and_hardly_ever_called_unchanged():
    noise = np.random.default_rng(1)
    found = Counter(verdict(noise, 0.10, 200) for _ in range(400))
    assert found["regressed"] >= 0.85 * 400
    assert found["unchanged"] <= 2


def test_a_case_at_its_threshold_is_rarely_called_unchanged_over_sixty_looks():
    noise, greens = np.random.default_rng(2), 0
    for _ in range(600):
        replicates = [Replicate(each, 0.0) for each in noise.normal(math.log1p(0.05), 0.3, 62)]
        intervals = (decide(replicates[:pairs], 0.05, 200).interval for pairs in range(3, 63))
        greens += any(high < 0.05 for _, high in intervals)
    assert greens <= 0.05 * 600


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ([1.0, 1.0], "inconclusive"),
        ([1.0, 1.0, 1.0], "regressed"),
        ([0.03, 0.03, 0.03], "unchanged"),
        ([-0.2, -0.2, -0.2], "improved"),
        ([0.2] * 12 + [0.0], "inconclusive"),
        ([0.78, 0.0, 0.0], "inconclusive"),
    ],
)
def test_verdicts(changes, name):
    assert decide([Replicate(math.log1p(each), 1e-6) for each in changes], 0.05, 6).verdict.value == name


def test_one_disturbed_pair_does_not_keep_a_case_open():
    calm = [Replicate(each, 0.01**2) for each in (0.01, -0.01, 0.0, 0.005, -0.005, 0.0)]
    assert decide([Replicate(0.4, 0.5**2), *calm], 0.05, 6).verdict.value == "unchanged"


def test_counts_need_no_statistics():
    base = Facts("", {}, {"graphs": 1, "ops": 3, "fallbacks": None, "collectives": 2, "peak_memory": 1000})
    head = Facts("", {}, {"graphs": 2, "ops": 9, "fallbacks": 1, "collectives": 1, "peak_memory": 1040})
    moved = ("collectives 2 -> 1", "ops 3 -> 9", "peak_memory 1000 B -> 1.02 KiB")
    assert moved_figures(base, head, Limits(0.05)) == Moved(("graphs 1 -> 2",), moved, "graphs 1 -> 2")


@pytest.mark.parametrize(
    ("before", "after", "threshold", "worse"),
    [
        (1000, 2000, None, False),
        (2**24, 2**24 + 2**17, None, False),
        (2**20, 2**20 + 2**17, None, True),
        (1000, 1040, "3%", True),
        (2**20, 2**21, "2MiB", False),
        (2**30, 2**30 + 1, "0", True),
    ],
)
def test_the_memory_threshold(before, after, threshold, worse):
    sides = (Facts("", {}, {"peak_memory": size}) for size in (before, after))
    assert bool(moved_figures(*sides, Limits(0.05, threshold and parse_growth(threshold))).worse) == worse


def test_other_settings_are_incomparable():
    sides = [Facts("", {"timer": timer}) for timer in ("wall", "events")]
    assert other_settings(*sides) == "the settings differ: timer was wall and is events"


@pytest.mark.parametrize("risk", [0.4, 0.01, 1e-5, 1e-10])
def test_students_quantile_agrees_with_scipy(risk):
    for freedom in (*range(1, 12), 59, 60, 500):
        assert student_quantile(freedom, risk) == pytest.approx(scipy.stats.t.isf(risk, freedom), rel=1e-4)

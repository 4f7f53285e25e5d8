"""The decision rule, on a seeded simulation of a noisy machine and on slices recorded from a real one."""

import json
import math
from collections import Counter
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from simulation import MOST_FORKS, judge

from pytest_accelbench._util.stats import student_quantile
from pytest_accelbench._util.units import parse_growth
from pytest_accelbench.gate.inputs import other_settings
from pytest_accelbench.gate.stats.model import Noise, Replicate
from pytest_accelbench.gate.stats.sequential import Limits, Moved, Peers, decide, moved_figures
from pytest_accelbench.measure.timing.sampling import CallInfo

# The standard deviation of a slice's log ratio, of what stays with a pair, and of what stays with a template.
KINDS = {
    "calm": (0.02, 0.005, 0.002),
    "usual": (0.06, 0.012, 0.006),
    "biased": (0.06, 0.012, 0.012),
    "lucky": (0.03, 0.05, 0.01),
}
# From benchmarks/record_slices.py.
RECORDED = json.loads(Path(__file__).with_name("slices.json").read_text())


def simulated(noise, change, kind):
    of_slices, of_pairs, of_templates = KINDS[kind]

    def source(template):
        bias = math.log1p(change) + of_templates * noise.normal()
        while True:
            luck = of_pairs * noise.standard_t(5) * math.sqrt(3 / 5)
            wild = 0.5 * noise.choice([-1, 1]) if noise.random() < 0.01 else 0  # It is far off for all its life.
            ratios = np.exp(bias + luck + wild + 0.7 * of_slices * noise.standard_t(3, 8).clip(-40, 40))
            yield float(ratios.mean()), ratios.tolist()

    return source


def replayed(noise, change, name):
    """The recorded templates in a new order. The code was the same, so either side can be taken for the head."""
    whole = [pairs for pairs in RECORDED[name] if len(pairs) == MOST_FORKS]
    order = noise.permutation(len(whole))

    def source(template):
        pairs, sign = whole[order[template]], noise.choice([-1, 1])
        for index in noise.permutation(len(pairs)):
            mean, *ratios = ((1 + change) * math.exp(sign * each / 1e4) for each in pairs[index])
            yield mean, ratios

    return source


def verdicts(sources, threshold=0.05, templates=8):
    return [each.verdict.value for each in judge(sources, threshold, templates)]


def test_at_most_one_suite_in_a_hundred_is_falsely_red_or_has_a_case_called_improved():
    """At a true 2%, 2,000 suites would have 20 or fewer less than once in a thousand tries."""
    noise = np.random.default_rng(0)
    # At a threshold of 2%, noise alone takes an estimate past it.
    suites = [verdicts([simulated(noise, 0, kind) for kind in ("biased", "lucky")], 0.02, 3) for _ in range(2000)]
    assert sum("regressed" in each for each in suites) <= 20
    assert sum("improved" in each for each in suites) <= 20


def test_a_thousand_cases_settle_and_only_the_slower_one_stands_out():
    noise = np.random.default_rng(1)
    slower, *others = verdicts([simulated(noise, 0.0 if n else 0.3, list(KINDS)[n % 4]) for n in range(1000)])
    assert slower == "regressed"
    assert set(others) <= {"unchanged", "inconclusive"}
    assert others.count("unchanged") >= 980


@pytest.mark.parametrize(
    ("change", "threshold", "kind"), [(0.1, 0.05, "biased"), (0.1, 0.05, "lucky"), (0.03, 0.02, "usual")]
)
def test_a_real_slowdown_is_caught_and_hardly_ever_called_unchanged(change, threshold, kind):
    noise = np.random.default_rng(2)
    found = Counter(verdicts([simulated(noise, change, kind)], threshold)[0] for _ in range(200))
    assert found["regressed"] >= 0.9 * 200
    assert found["unchanged"] <= 2


@pytest.mark.parametrize("kind", ["biased", "lucky"])
def test_under_one_case_in_twenty_is_called_unchanged_at_its_threshold(kind):
    noise = np.random.default_rng(3)
    found = Counter(verdicts([simulated(noise, 0.05, kind)], templates=6)[0] for _ in range(600))
    assert found["unchanged"] < 0.05 * 600


def test_the_promises_hold_on_recorded_slices():
    noise = np.random.default_rng(4)

    def suites(count, change):
        return [verdicts([replayed(noise, change, name) for name in RECORDED], templates=10) for _ in range(count)]

    identical = suites(200, 0)
    assert sum(bool({"regressed", "improved"} & set(each)) for each in identical) <= 2
    at_threshold, slower = (Counter(chain(*suites(40, change))) for change in (0.05, 0.1))
    assert at_threshold["unchanged"] < 0.05 * at_threshold.total()
    assert slower["unchanged"] <= 0.01 * slower.total()
    # The recording is of a noisy machine, and has few pairs of each case.
    assert slower["regressed"] >= 0.8 * slower.total()
    assert Counter(chain(*identical))["unchanged"] >= 0.9 * 200 * len(RECORDED)


@pytest.mark.parametrize(
    ("templates", "name"),
    [
        ([[1.0], [1.0]], "inconclusive"),
        ([[1.0, 1.0], [1.0]], "regressed"),
        ([[1.0] * 9], "inconclusive"),
        ([[0.2] * 12, [0.0]], "inconclusive"),
        ([[0.0, 0.0, 0.0]], "unchanged"),
        ([[0.03] * 9], "inconclusive"),
        ([[0.03] * 3] * 4, "unchanged"),
        ([[-0.3, -0.3], [-0.3]], "improved"),
        ([[0.78], [0.0, 0.0]], "inconclusive"),
        ([[0.08, 0.08], [0.08]], "inconclusive"),
    ],
)
def test_verdicts(templates, name):
    pairs = [Replicate(math.log1p(each), at, 1e-6, 9) for at, changes in enumerate(templates) for each in changes]
    assert decide(pairs, 0.05, Peers(6)).verdict.value == name


def test_one_disturbed_pair_does_not_keep_a_case_open():
    calm = [Replicate(each, 0, 0.01**2, 9) for each in (0.01, -0.01, 0.0, 0.005, -0.005, 0.0)]
    assert decide([Replicate(0.4, 0, 0.5**2, 9), *calm], 0.05, Peers(6)).verdict.value == "unchanged"


def test_pairs_that_agree_are_trusted_less_where_their_slices_or_other_cases_do_not():
    def verdict(of_slices, others):
        noise = Noise.among([[Replicate(each, 0, 0.01**2, 9) for each in others]] * 5)
        return decide([Replicate(0.0, 0, of_slices**2, 9)] * 3, 0.05, Peers(6, noise)).verdict.value

    assert verdict(0.01, [-0.01, 0.0, 0.01]) == "unchanged"
    assert verdict(0.05, [-0.01, 0.0, 0.01]) == verdict(0.01, [-0.05, 0.0, 0.05]) == "inconclusive"


def test_counts_need_no_statistics():
    base = CallInfo("", {}, {"graphs": 1, "ops": 3, "fallbacks": None, "collectives": 2, "peak_memory": 1000})
    head = CallInfo("", {}, {"graphs": 2, "ops": 9, "fallbacks": 1, "collectives": 1, "peak_memory": 1040})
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
    sides = (CallInfo("", {}, {"peak_memory": size}) for size in (before, after))
    assert bool(moved_figures(*sides, Limits(0.05, threshold and parse_growth(threshold))).worse) == worse


def test_other_settings_are_incomparable():
    sides = [CallInfo("", {"timer": timer}) for timer in ("wall", "events")]
    assert other_settings(*sides) == "the settings differ: timer was wall and is events"


@pytest.mark.parametrize("risk", [0.4, 0.01, 1e-5, 1e-10])
def test_students_quantile_agrees_with_scipy(risk):
    for freedom in (*range(1, 12), 59, 60, 500):
        assert student_quantile(freedom, risk) == pytest.approx(scipy.stats.t.isf(risk, freedom), rel=1e-4)

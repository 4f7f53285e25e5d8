"""The rule for tracked figures and cold compile time, on seeded noise."""

import random
from collections import Counter

import pytest

from pytest_accelbench.gate.readings import judge
from pytest_accelbench.results import Tracked, Verdict


def decided(name, base, head, better="lower", threshold=None):
    pairs = []
    while True:
        pairs.append(tuple(Tracked(side(), better, threshold=threshold) for side in (base, head)))
        if (found := judge(name, pairs, 0.05)).is_final:
            return found


@pytest.mark.parametrize(
    ("base", "head", "better", "threshold", "verdict", "pairs"),
    [
        (0.9, 0.45, "higher", None, "regressed", 4),
        (0.9, 0.45, "lower", None, "improved", 4),
        (0.45, 0.9, None, None, "regressed", 4),
        (0.9, 0.88, "higher", None, "unchanged", 2),
        (0.9, 0.88, "higher", 0.01, "regressed", 4),
        (100, 100, "lower", 0, "unchanged", 2),
        (-10, -12, "higher", None, "regressed", 4),
        (0, 1, "lower", None, "regressed", 4),
    ],
)
def test_a_steady_figure_is_judged_in_its_better_direction(base, head, better, threshold, verdict, pairs):
    found = decided("score", lambda: base, lambda: head, better, threshold)
    assert (str(found.verdict), found.pairs) == (verdict, pairs)


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("score", lambda noise: noise.gauss(1, 0.3)),
        ("score", lambda noise: noise.choice([0.5, 1])),
        ("compile_time", lambda noise: 10 * noise.lognormvariate(0, 0.25)),
    ],
)
def test_noise_alone_is_red_less_than_once_in_a_hundred(name, draw):
    noise = random.Random(0)
    verdicts = Counter(decided(name, lambda: draw(noise), lambda: draw(noise)).verdict for _ in range(1000))
    assert verdicts[Verdict.REGRESSED] < 10


@pytest.mark.parametrize(("extra", "verdict", "most_pairs"), [(3, "regressed", 4.5), (0, "unchanged", 3.5)])
def test_three_more_seconds_of_a_noisy_compile_are_caught_in_few_pairs(extra, verdict, most_pairs):
    noise = random.Random(0)

    def compiling(seconds):
        return lambda: seconds * noise.lognormvariate(0, 0.06)

    found = [decided("compile_time", compiling(5), compiling(5 + extra)) for _ in range(200)]
    assert sum(str(each.verdict) == verdict for each in found) >= 196
    assert sum(each.pairs for each in found) / 200 < most_pairs


def test_a_short_compile_may_double():
    assert decided("compile_time", lambda: 0.1, lambda: 0.2).verdict is Verdict.UNCHANGED

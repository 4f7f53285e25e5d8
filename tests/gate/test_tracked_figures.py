"""Tracked figures and cold compile time in the gate: the rule, on seeded noise."""

import random
from collections import Counter

import pytest

from pytest_accelbench.gate.case import Outcome
from pytest_accelbench.gate.compare import Comparison
from pytest_accelbench.gate.evidence.tracked import TrackedEvidence
from pytest_accelbench.report.schema import Judgement
from pytest_accelbench.results import Tracked, Verdict


def decided(name, base, head, better="lower", threshold=None):
    """Give each pair its own fork servers, as the gate does once a figure has moved."""
    found = TrackedEvidence(0.05)
    for server in range(100):
        found.add(*({name: Tracked(side(), better, threshold=threshold)} for side in (base, head)), server, 1)
        if not found.assessments[name].outcomes:
            return found.assessments[name]
    return pytest.fail("it never settled")


@pytest.mark.parametrize(
    ("base", "head", "better", "threshold", "verdict", "pairs"),
    [
        (0.9, 0.45, "higher", None, "regressed", 4),
        (0.9, 0.45, "lower", None, "improved", 4),
        (0.45, 0.9, None, None, "regressed", 4),
        (0.9, 0.88, "higher", None, "unchanged", 3),
        (0.9, 0.88, "higher", 0.01, "regressed", 4),
        (100, 100, "lower", 0, "unchanged", 3),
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
def test_noise_alone_is_seldom_red(name, draw):
    noise = random.Random(0)
    verdicts = Counter(decided(name, lambda: draw(noise), lambda: draw(noise)).verdict for _ in range(300))
    assert verdicts[Verdict.REGRESSED] <= 5


def test_a_loss_that_noise_hides_is_inconclusive_and_not_green():
    noise = random.Random(0)
    found = [decided("score", lambda: noise.gauss(1, 0.3), lambda: noise.gauss(1.2, 0.3)) for _ in range(500)]
    assert Counter(each.verdict for each in found)[Verdict.UNCHANGED] <= 0.03 * 500
    assert any("varies too much" in each.reason for each in found)


@pytest.mark.parametrize(("extra", "verdict", "most_pairs"), [(3, "regressed", 4.5), (0, "unchanged", 3.6)])
def test_three_more_seconds_of_a_noisy_compile_are_caught_in_few_pairs(extra, verdict, most_pairs):
    noise = random.Random(0)

    def compiling(seconds):
        return lambda: seconds * noise.lognormvariate(0, 0.06)

    found = [decided("compile_time", compiling(5), compiling(5 + extra)) for _ in range(200)]
    assert sum(str(each.verdict) == verdict for each in found) >= 196
    assert sum(each.pairs for each in found) / 200 < most_pairs


def test_a_short_compile_may_double():
    assert decided("compile_time", lambda: 0.1, lambda: 0.2).verdict is Verdict.UNCHANGED


@pytest.mark.parametrize(("head", "outcomes"), [(1, set()), (2, {Outcome.TRACKED_MOVED, Outcome.PAST_THRESHOLD})])
def test_forks_of_one_server_can_show_only_that_nothing_moved(head, outcomes):
    found = TrackedEvidence(0.05)
    for _ in range(10):
        found.add({"loss": Tracked(1, "lower")}, {"loss": Tracked(head, "lower")}, 7, 1)
    assert found.assessments["loss"].outcomes == outcomes


@pytest.mark.parametrize(
    ("base", "head", "reason"),
    [
        ({"f1": Tracked(1)}, {}, "f1 is not tracked on the working tree"),
        ({}, {"f1": Tracked(1)}, "f1 is not tracked on the base"),
        ({"size": Tracked(1, unit="MiB")}, {"size": Tracked(1, unit="GiB")}, "the unit of size was 'MiB' and is 'GiB'"),
        ({"compile_time": None}, {"compile_time": None}, "compile_time is not known on either side"),
    ],
)
def test_why_a_figure_cannot_be_compared(base, head, reason):
    found = TrackedEvidence(0.05)
    found.add(base, head, 0, 1)
    (assessment,) = found.assessments.values()
    assert assessment.verdict is Verdict.INCOMPARABLE
    assert reason in assessment.reason


@pytest.mark.parametrize(("now", "verdict"), [(0.95, "unchanged"), (0.949999988, "unchanged"), (0.94999, "regressed")])
def test_a_loss_of_just_the_threshold_is_not_past_it(now, verdict):
    assert decided("accuracy", lambda: 1, lambda: now, "higher").verdict.value == verdict


@pytest.mark.parametrize(("later", "verdict"), [({"tail": Tracked(1)}, Verdict.UNCHANGED), ({}, Verdict.INCOMPARABLE)])
def test_a_figure_that_a_quick_repeat_lacks_is_read_from_full_runs(later, verdict):
    found = TrackedEvidence(0.05)
    for read in ({"tail": Tracked(1)}, {}):
        found.add(read, read, 0, 1)
    for server in (1, 2):
        assert Outcome.TRACKED_MOVED in found.assessments["tail"].outcomes or not later
        found.add(later, later, server, 1)
    assert (found.assessments["tail"].outcomes, found.assessments["tail"].verdict) == (set(), verdict)


def test_a_name_cannot_break_a_failures_line():
    found = decided("a\nb", lambda: 1, lambda: 2, None)
    assert found.headline == r"a\nb +100.0%"
    assert found.reason.startswith(r"a\nb 1 -> 2")


@pytest.mark.parametrize(("time", "nothing"), [(Verdict.UNCHANGED, False), (Verdict.INCONCLUSIVE, True), (None, True)])
def test_a_noisy_figure_does_not_fail_a_run_whose_time_was_compared(time, nothing):
    found = {"test": Judgement(Verdict.INCONCLUSIVE, time_verdict=time)}
    assert Comparison("main", found, {}, (), (), (), base_is_empty=False).nothing_compared == nothing

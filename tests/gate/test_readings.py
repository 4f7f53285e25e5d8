"""Tracked figures and cold compile time in the gate: the rule on seeded noise, and then a real run."""

import dataclasses
import random
from collections import Counter

import pytest

from pytest_accelbench.gate import readings
from pytest_accelbench.gate.compare import Comparison
from pytest_accelbench.gate.readings import Readings
from pytest_accelbench.gate.stats.sequential import Decision
from pytest_accelbench.report.schema import Judgement
from pytest_accelbench.results import Tracked, Verdict


def decided(name, base, head, better="lower", threshold=None):
    """Give each pair its own template, as the gate does while a figure is in doubt."""
    found = Readings()
    for template in range(100):
        sides = ({name: Tracked(side(), better, threshold=threshold)} for side in (base, head))
        found.add(*sides, template, 0.05, 1)
        if found.are_settled:
            return found.beside(None)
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
    found = [decided("score", lambda: noise.gauss(1, 0.3), lambda: noise.gauss(1.2, 0.3)) for _ in range(100)]
    assert Counter(each.verdict for each in found)[Verdict.UNCHANGED] <= 3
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


@pytest.mark.parametrize(("head", "settled"), [(1, True), (2, False)])
def test_forks_of_one_template_can_show_only_that_nothing_moved(head, settled):
    found = Readings()
    for _ in range(10):
        found.add({"loss": Tracked(1, "lower")}, {"loss": Tracked(head, "lower")}, 7, 0.05, 1)
    assert (found.are_settled, found.are_in_doubt, found.are_suspect) == (settled, not settled, not settled)


@pytest.mark.parametrize(
    ("base", "head", "reason"),
    [
        ({"f1": Tracked(1)}, {}, "f1 is not tracked on the working tree"),
        ({}, {"f1": Tracked(1)}, "f1 is not tracked on the base"),
        ({"size": Tracked(1, unit="MiB")}, {"size": Tracked(1, unit="GiB")}, "the unit of size was 'MiB' and is 'GiB'"),
        ({"compile_time": None}, {"compile_time": None}, "compile_time is not known on either side"),
    ],
)
def test_a_figure_that_cannot_be_compared_is_no_plain_pass_and_hides_no_slowdown(base, head, reason):
    found = Readings()
    found.add(base, head, 0, 0.05, 1)
    same, slower = (found.beside(Decision(verdict, "the time's")) for verdict in (Verdict.UNCHANGED, Verdict.REGRESSED))
    assert (same.verdict, slower.verdict) == (Verdict.INCOMPARABLE, Verdict.REGRESSED)
    assert reason in same.reason
    assert slower.reason == f"the time's; {same.reason}"


@pytest.mark.parametrize(("now", "verdict"), [(0.95, "unchanged"), (0.949999988, "unchanged"), (0.94999, "regressed")])
def test_a_loss_of_just_the_threshold_is_not_past_it(now, verdict):
    pairs = [(Tracked(1, "higher"), Tracked(now, "higher"))] * 4
    assert readings.judge("accuracy", pairs, 0.05, 1).verdict.value == verdict


@pytest.mark.parametrize(("later", "verdict"), [({"tail": Tracked(1)}, Verdict.UNCHANGED), ({}, Verdict.INCOMPARABLE)])
def test_a_figure_that_a_quick_repeat_lacks_is_read_from_full_runs(later, verdict):
    found = Readings()
    for read in ({"tail": Tracked(1)}, {}):
        found.add(read, read, 0, 0.05, 1)
    for template in (1, 2):
        assert found.are_in_doubt or not later
        found.add(later, later, template, 0.05, 1)
    assert (found.are_settled, found.beside(None).verdict) == (True, verdict)


def test_a_name_cannot_break_a_failures_line():
    found = Readings()
    for template in range(4):
        found.add({"a\nb": Tracked(1)}, {"a\nb": Tracked(2)}, template, 0.05, 1)
    assert found.headline(Verdict.REGRESSED) == r"a\nb +100.0%"
    assert found.beside(None).reason.startswith(r"a\nb 1 -> 2")


@pytest.mark.parametrize(("time", "nothing"), [(Verdict.UNCHANGED, False), (Verdict.INCONCLUSIVE, True), (None, True)])
def test_a_noisy_figure_does_not_fail_a_run_whose_time_was_compared(time, nothing):
    found = {"test": Judgement(Verdict.INCONCLUSIVE, time_verdict=time)}
    assert Comparison("main", found, {}, (), (), (), base_is_empty=False).nothing_compared == nothing


TESTS = """
    import types, pytest, torch, scripted, lib
    pytestmark = pytest.mark.benchmark(timer=scripted.clock)

    def test_timed(accelbench):
        accelbench(scripted.spend, 1e-3)
        accelbench.track("accuracy", lib.ACCURACY, better="higher")
    def test_untimed(accelbench): accelbench.track("size", lib.SIZE, better="lower", unit="MiB")

    @pytest.mark.accel(latency=True)
    @pytest.mark.accel_budget(p99="2ms")
    def test_same(accelbench):
        accelbench(scripted.spend, 1e-3)
        accelbench.track("accuracy", 0.5, better="higher")

    @pytest.mark.parametrize("cache", [pytest.param(each, marks=pytest.mark.accel(compile_cache=each)) for each in ("cold", "warm")])
    def test_compiled(accelbench, monkeypatch, cache):
        monkeypatch.setattr("pytest_accelbench.measure.compile.warmup.time", types.SimpleNamespace(perf_counter=scripted.clock))
        def backend(graph, inputs):
            scripted.spend(lib.COMPILING)
            return lambda *args: scripted.spend(1e-3) or graph(*args)
        accelbench(torch.compile(lambda x: x + 1, backend=backend), torch.ones(1))
"""


def test_the_gate_judges_tracked_figures_and_cold_compile_time(project, monkeypatch):
    for rule in ("_TRACKED", "_COMPILING"):  # Each pair in doubt has to import torch twice.
        monkeypatch.setattr(readings, rule, dataclasses.replace(getattr(readings, rule), least_for_change=2))
    project.write("test_it.py", TESTS)
    project.write("lib.py", "ACCURACY, SIZE, COMPILING = 0.9, 8, 5")
    project.commit()
    project.write("lib.py", "ACCURACY, SIZE, COMPILING = 0.45, 2, 8")
    ran = project.gate()
    found = {name.replace("cpu-fwd-fp32-eager", ""): it for name, it in ran.cases.items()}
    assert {name: it["verdict"] for name, it in found.items()} == {
        "test_timed[]": "regressed",
        "test_compiled[-cold]": "regressed",
        "test_untimed[]": "improved",
        "test_same[]": "unchanged",
        "test_compiled[-warm]": "unchanged",
    }, ran.output
    headlines = [found[name]["headline"] for name in ("test_timed[]", "test_compiled[-cold]", "test_untimed[]")]
    assert headlines == ["accuracy -50.0%", "compile_time +60.0%", "size -75.0%"]
    ran.fails("test_timed", "accuracy 0.9 -> 0.45 over 2 process pairs; the threshold is 5%")
    ran.fails("test_compiled[cpu-fwd-fp32-eager-cold]", "compile_time 5 s -> 8 s")
    assert ran.figures("test_same")["p99"] == pytest.approx(1e-3)
    assert ran.figures("test_timed")["gate"]["time_verdict"] == "unchanged"
    assert "run again" not in ran.output
    for name, loss in {
        "test_timed": ("accuracy", 0.9, 0.45),
        "test_compiled[cpu-fwd-fp32-eager-cold]": ("compile_time", 5, 8),
    }.items():
        (saved,) = ran.figures(name)["gate"]["losses"]  # As `accelbench bisect` reads it.
        assert (saved["figure"], saved["before"], saved["after"], saved["margin"]) == pytest.approx(
            (*loss, 0), abs=1e-6
        )

from pytest_accelbench.gate.evidence import Evidence, SideResult
from pytest_accelbench.gate.messages import GatedTest
from pytest_accelbench.gate.plugin import explanation
from pytest_accelbench.measure.sampling import Facts
from pytest_accelbench.workers.reports import RemoteResult

PASSED = RemoteResult(None, None)


def test_drift_between_two_profiles_does_not_blame_the_wrong_operator():
    def side(mm, add, drift):
        profile = {"mm": mm * drift, "add": add * drift}
        return SideResult(PASSED, {"": Facts("", {})}, slices={"": [[mm + add] * 2] * 2}, operators={"": profile})

    evidence = Evidence(GatedTest("test_a"), 0.05)
    for _ in range(3):
        evidence.add(side(8e-3, 2e-3, drift=1), side(8e-3, 3e-3, drift=1.4), None, cases=1)
    _, time, _, operators = explanation(evidence.entry("").judgement("main", 0.05))
    assert time.startswith("time: 10 ms -> 11 ms, +10.0%")
    assert operators == "operators: add +1 ms"


def test_a_count_that_is_the_reason_is_not_repeated_among_the_causes():
    def side(**figures):
        return SideResult(PASSED, {"": Facts("", {}, figures)}, slices={"": [[1e-3] * 2] * 2})

    evidence = Evidence(GatedTest("test_a"), 0.05)
    evidence.add(side(graphs=1, ops=5), side(graphs=2, ops=7), None, cases=1)
    found = evidence.entry("").judgement("main", 0.05)
    assert (found.reason, found.details) == ("graphs 1 -> 2", ("other counts: ops 5 -> 7",))

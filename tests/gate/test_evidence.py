from pytest_accelbench.gate.evidence import Evidence, SideResult
from pytest_accelbench.workers.reports import RemoteResult

OFFER = {"": {"inputs": "", "settings": {}, "counts": {}, "peak_memory": None}}


def test_drift_between_two_profiles_does_not_blame_the_wrong_operator():
    def take(mm, add, drift):
        profile = {"mm": mm * drift, "add": add * drift}
        return SideResult(RemoteResult([]), OFFER, slices={"": [[mm + add] * 2] * 2}, operators={"": profile})

    evidence = Evidence("test_a", 0.05)
    for _ in range(3):
        evidence.add(take(8e-3, 2e-3, drift=1), take(8e-3, 3e-3, drift=1.4), None, cases=1)
    time, _, operators = evidence.entry("").explanation()
    assert time.startswith("time: 10 ms -> 11 ms, +10.0%")
    assert operators == "operators: add +1 ms"


def test_a_count_that_is_the_reason_is_not_repeated_among_the_causes():
    def take(graphs, ops):
        offer = {"": {**OFFER[""], "counts": {"graphs": graphs, "ops": ops}}}
        return SideResult(RemoteResult([]), offer, slices={"": [[1e-3] * 2] * 2})

    evidence = Evidence("test_a", 0.05)
    evidence.add(take(graphs=1, ops=5), take(graphs=2, ops=7), None, cases=1)
    entry = evidence.entry("")
    assert (entry.verdict.reason, entry.causes()) == ("graphs 1 -> 2", ["other counts: ops 5 -> 7"])

from pytest_accelbench.gate.entry import Entry, Observation
from pytest_accelbench.gate.inputs import InputCheck
from pytest_accelbench.gate.protocol import Profiled
from pytest_accelbench.gate.sampler import Sampled
from pytest_accelbench.gate.stats.sequential import Limits, Peers
from pytest_accelbench.measure.timing.sampling import CallInfo


def weighed(base, head, pairs):
    entry = Entry("test_a", Limits(0.05), InputCheck(same_test=False))
    for _ in range(pairs):
        entry.weigh(base, head, Peers(1), sequential=False)
    return entry


def test_drift_between_two_profiles_does_not_blame_the_wrong_operator():
    def side(mm, add, drift):
        profile = Profiled({"mm": mm * drift, "add": add * drift})
        return Observation(CallInfo("", {}), Sampled([[mm + add] * 2] * 2, mm + add), profile)

    entry = weighed(side(8e-3, 2e-3, drift=1), side(8e-3, 3e-3, drift=1.4), pairs=3)
    assert [round(each, 6) for each in entry.times()] == [0.010, 0.011]
    assert entry.causes()[-1] == "operators: add +1 ms"


def test_a_count_that_is_the_reason_is_not_repeated_among_the_causes():
    def side(**figures):
        return Observation(CallInfo("", {}, figures), Sampled([[1e-3] * 2] * 2, 1e-3))

    entry = weighed(side(graphs=1, ops=5), side(graphs=2, ops=7), pairs=1)
    assert (entry.decision.reason, entry.causes()) == ("graphs 1 -> 2", ["other counts: ops 5 -> 7"])

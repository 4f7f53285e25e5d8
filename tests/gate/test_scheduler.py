"""The scheduler and the pool, with mock sides that have no noise."""

from simulated_machine import Case, Machine, Side

from pytest_accelbench.measure.timing.sampling import PLAIN, CallInfo
from pytest_accelbench.workers.group import CannotFork
from pytest_accelbench.workers.reports import RemoteResult, failed


def verdicts(found):
    return {name: each.verdict.value for name, each in found.items()}


def test_a_settled_case_is_not_run_again():
    machine = Machine({"same": Case(), "close": Case(0.04)})
    assert set(verdicts(machine.gate()).values()) == {"unchanged"}
    assert machine.events["head ran same"] == 3 < machine.events["head ran close"]


def test_a_red_rests_on_two_starts():
    machine = Machine({"slower": Case(1)})
    assert verdicts(machine.gate()) == {"slower": "regressed"}
    assert machine.events["head started"] == 2


def test_after_the_time_limit_only_suspects_go_on():
    machine = Machine({"same": Case(), "slower": Case(1)})
    assert verdicts(machine.gate(limit=1e-3)) == {"same": "inconclusive", "slower": "regressed"}
    assert machine.events["head ran same"] == 1


def test_a_suspect_gets_twelve_pairs_after_the_time_limit():
    class Erratic(Case):
        def timer(self, side):
            seconds = 1e-3 * (1 + side.is_head * (0.25 if side.machine.events["head ran a"] % 2 else -0.1))
            return lambda calls: (seconds, seconds)

    (found,) = Machine({"a": Erratic()}).gate(limit=1e-3).values()
    assert (found.verdict.value, found.pairs) == ("inconclusive", 12)


def test_a_test_that_fails_in_a_fork_is_compared_in_fresh_processes():
    class MindsItsPid(Case):
        def result(self, side):
            return failed("it is a fork", reusable=True) if side.is_fork else super().result(side)

    machine = Machine({"a": MindsItsPid(), "b": Case()})
    assert verdicts(machine.gate()) == {"a": "unchanged", "b": "unchanged"}
    assert "a failed, and is run again in fresh processes: it is a fork" in "".join(machine.output)


def test_a_base_that_always_fails_is_tried_twice():
    class Broken(Case):
        def result(self, side):
            return super().result(side) if side.is_head else failed("broken", reusable=True)

    machine = Machine({"a": Broken()})
    assert machine.gate()["a"].reason == "the base side fails: broken"
    assert machine.events["base ran a"] == 2


def test_a_plain_test_that_our_calls_break_is_run_as_written():
    class CountsItsCalls(Case):
        def info(self, side):
            return CallInfo("", PLAIN)

        def result(self, side):
            return super().result(side) if side.request.as_written else failed("too many calls", reusable=True)

    assert verdicts(Machine({"a": CountsItsCalls(1)}).gate()) == {"a": "regressed"}


def test_a_device_that_takes_one_process_is_found_out_once():
    class Exclusive(Case):
        def result(self, side):
            is_second = side.machine.events["base started"] == side.machine.events["head started"] == 1
            return RemoteResult(None, None, device_taken=True) if is_second and side.is_head else super().result(side)

    machine = Machine({"a": Exclusive(), "b": Exclusive(1)})
    assert verdicts(machine.gate()) == {"a": "unchanged", "b": "regressed"}
    assert "".join(machine.output).count("takes one process at a time") == 1


def test_sides_that_cannot_fork_are_asked_once(monkeypatch):
    def refuse(side):
        side.machine.spend(0, "refused")
        raise CannotFork("a thread is running")

    monkeypatch.setattr(Side, "await_fork", refuse)
    machine = Machine({"a": Case()})
    assert verdicts(machine.gate()) == {"a": "unchanged"}
    assert (machine.events["refused"], machine.events["head started"]) == (2, 3)

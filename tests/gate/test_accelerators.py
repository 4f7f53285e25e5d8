"""Two sides that share one accelerator."""

import os

import pytest

from pytest_accelbench.gate import controller
from pytest_accelbench.gate.checkout.launching import Selection
from pytest_accelbench.gate.checkout.trees import checked_out
from pytest_accelbench.gate.compare import compare
from pytest_accelbench.gate.protocol import GatedTest
from pytest_accelbench.options import Options
from pytest_accelbench.results import Verdict
from pytest_accelbench.workers.assignments import Assignment
from pytest_accelbench.workers.group import Launch


def test_the_sides_set_up_in_turn(simple, monkeypatch):
    steps, begin, listen = [], controller.SideController.begin, controller.SideController._listen

    def begun(side, *args):
        steps.append(("begins", side.name))
        begin(side, *args)

    def heard(side):
        steps.append(("is heard", side.name))
        return listen(side)

    monkeypatch.setattr(controller.SideController, "begin", begun)
    monkeypatch.setattr(controller.SideController, "_listen", heard)
    monkeypatch.setattr("pytest_accelbench.workers.group.Group.speaks_within", lambda *_: False)  # A long set-up.
    test = GatedTest("test_ops.py::test_op[a]", Assignment(timed=("cuda-0",), used=("cpu", "cuda-0")))
    launch = Launch(["-p", "scripted"], simple.path, dict(os.environ), Options())
    with checked_out(simple.path, "HEAD") as base, checked_out(simple.path, "HEAD") as head:
        comparison = compare(base, head, Selection(launch, simple.path, simple.path, tests=[test]))
    assert comparison.judgements[test.nodeid].verdict is Verdict.UNCHANGED
    following = [(name, steps[at + 1]) for at, (step, name) in enumerate(steps) if step == "begins"]
    assert len(following) >= 6
    assert all(step == ("is heard", name) for name, step in following)


def test_whole_processes_alternate_on_a_gpu_in_exclusive_process_mode(project, tmp_path):
    conftest = f"""
        import fcntl, pytest
        @pytest.fixture(scope="session", autouse=True)
        def context():
            with open({str(tmp_path / "gpu")!r}, "w") as gpu:
                try: fcntl.flock(gpu, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError: raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
                yield
    """
    project.write("conftest.py", conftest)
    project.tests()
    project.costs(same=1, slower=1)
    project.commit()
    project.costs(same=1, slower=2)
    ran = project.gate()
    assert ran.verdicts == {"test_op[same]": "unchanged", "test_op[slower]": "regressed"}, ran.output
    assert ran.output.count("takes one process at a time") == 1


@pytest.fixture
def on_fakecuda(project, once):
    def gate():
        project.sample("on_fakecuda")
        project.write("lib.py", "IS_HEAD = False")
        project.commit()
        project.write("lib.py", "IS_HEAD = True")
        return project.gate("-p", "fakecuda", "--accel=fakecuda")

    return once("fakecuda", gate)


def test_a_call_that_can_no_longer_be_captured_is_not_green(on_fakecuda):
    on_fakecuda.fails("test_alone", "The base's call was timed", ".item()")


def test_a_compared_call_that_can_no_longer_be_captured_is_not_green(on_fakecuda):
    on_fakecuda.fails("test_compared", "The base's 'b' was timed")


def test_a_call_that_neither_side_can_capture_is_skipped(on_fakecuda):
    on_fakecuda.skipped("test_never", ".item()")


def test_a_call_that_both_sides_capture_passes(on_fakecuda):
    on_fakecuda.passed("test_same")


@pytest.mark.parametrize(("test", "change"), [("test_fills_the_queue", 0.01), ("test_no_longer_does", -0.01)])
def test_both_sides_are_timed_with_their_gaps_if_one_has_to_be(on_fakecuda, test, change):
    found = [round(case["change"], 2) for name, case in on_fakecuda.cases.items() if name.startswith(test)]
    assert found == [change], on_fakecuda.output

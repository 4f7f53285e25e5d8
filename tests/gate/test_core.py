"""`compare`, called as a program would call it: with no pytest session of its own."""

import os

import pytest

from pytest_accelbench.gate.checkout.launching import Selection
from pytest_accelbench.gate.checkout.trees import checked_out
from pytest_accelbench.gate.compare import compare
from pytest_accelbench.options import Options
from pytest_accelbench.results import Verdict
from pytest_accelbench.workers.group import Launch
from pytest_accelbench.workers.messages import RunTest, Stop, UnexpectedMessage, decode


def test_either_tree_may_be_any_commit(project, monkeypatch):
    project.tests()
    project.sample("lenient")
    for costs in ({"same": 1, "slower": 1, "gone": 1}, {"same": 1, "slower": 2}, {"same": 9, "slower": 9}):
        project.costs("src/lib.py", **costs)
        project.commit()
    monkeypatch.setenv("PYTHONPATH", str(project.path / "src"), prepend=os.pathsep)
    launch = Launch(["-p", "scripted"], project.path, dict(os.environ), Options())
    with checked_out(project.path, "HEAD~2") as base, checked_out(project.path, "HEAD~1") as head:
        comparison = compare(base, head, Selection(launch, project.path, project.path))
    found = {name.partition("::")[2]: each for name, each in comparison.judgements.items()}
    assert {name: each.verdict for name, each in found.items()} == {
        "test_op[same]": Verdict.UNCHANGED,
        "test_op[slower]": Verdict.REGRESSED,
        "test_lenient": Verdict.UNCHANGED,
        "test_op[gone]": Verdict.REMOVED,
    }
    assert found["test_op[slower]"].change == pytest.approx(1)
    assert not comparison.nothing_compared


def test_a_message_that_is_not_the_one_expected_is_an_error():
    assert decode(RunTest("a\ud800", None).encode()).expect(RunTest).nodeid == "a\ud800"
    with pytest.raises(UnexpectedMessage):
        decode(Stop().encode()).expect(RunTest)

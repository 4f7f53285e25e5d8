"""The search, on scripted comparisons."""

import math
import random

import msgspec
import pytest

from pytest_accelbench.gate.evidence.tracked import TrackedEvidence
from pytest_accelbench.history.bisect.findings import Bisection, Kind, move_of
from pytest_accelbench.history.bisect.graph import Graph
from pytest_accelbench.history.bisect.search import Search
from pytest_accelbench.report.schema import Judgement
from pytest_accelbench.results import Loss, Tracked, Verdict

LINE = {f"c{number}": [f"c{number - 1}"] for number in range(1, 65)}


class Script:
    """A commit costs the product of its own factor and its ancestors'."""

    def __init__(self, factors, parents=LINE, *, broken=(), blurred=(), graphs=(), good="c0"):
        self.factors, self.broken, self.blurred, self.graphs = factors, broken, blurred, graphs
        self.graph = Graph(good, list(parents)[-1], parents)
        self.calls, self.left = [], []

    def compare(self, base, head, cases, left):
        self.calls.append((base, head, list(cases)))
        self.left.append(left)
        return {case: self.judge(base, head, case) for case in cases}

    def judge(self, base, head, case):
        if any(it in self.broken or (case, it) in self.broken for it in (base, head)):
            return Judgement(Verdict.INCOMPARABLE, "it does not build")
        before, after = self.graph.ancestors(base), self.graph.ancestors(head)
        change = math.prod(self.factors[case].get(commit, 1) for commit in after - before) - 1
        verdict = Verdict.REGRESSED if change > 0.05 else Verdict.UNCHANGED
        if (base, head) in self.blurred:
            verdict = Verdict.INCONCLUSIVE
        if (after - before) & set(self.graphs):
            return Judgement(Verdict.REGRESSED, change=change, threshold=0.05, losses=(Loss("graphs", 1, 2),))
        return Judgement(verdict, change=change, interval=(change - 0.005, change + 0.005), threshold=0.05)

    def run(self):
        ends = {case: self.judge(self.graph.good, self.graph.bad, case) for case in self.factors}
        self.findings = Search(self.graph, self.compare).run(ends)
        return {(each.case, each.kind, each.line[0], each.line[-1]) for each in self.findings}


def culprit(number, case="a"):
    return case, Kind.CULPRIT, f"c{number - 1}", f"c{number}"


@pytest.mark.parametrize("seed", range(30))
def test_every_culprit_is_found_past_broken_commits(seed):
    draw = random.Random(seed)
    broken = draw.sample(range(1, 64), 6)
    places = draw.sample([it for it in range(1, 65) if not {it, it - 1} & set(broken)], 4)
    factors = {"a": {f"c{it}": 1.1 for it in places[:3]}, "b": {f"c{it}": 1.1 for it in places[2:]}, "c": {}}
    script = Script(factors, broken=[f"c{it}" for it in broken])
    assert script.run() == {*map(culprit, places[:3]), *(culprit(it, "b") for it in places[2:])}
    assert not any("c" in cases for _, _, cases in script.calls)


def test_cases_share_comparisons_and_the_commits_left_fall():
    script = Script({case: {"c21": 1.1} for case in "abc"})
    assert script.run() == {culprit(21, case) for case in "abc"}
    assert script.left == [64, 64, 32, 32, 16, 16, 8, 8, 4, 4, 2, 2]
    assert ("c20", "c21", ["a", "b", "c"]) in script.calls


def test_a_culprit_among_broken_commits_gives_their_range():
    script = Script({"a": {"c32": 1.2}, "b": {"c32": 1.2}}, broken=[("a", f"c{it}") for it in (30, 31, 32, 33)])
    assert script.run() == {("a", Kind.BROKEN, "c29", "c34"), culprit(32, "b")}
    assert sum("c32" in call[:2] and "a" in call[2] for call in script.calls) == 1


def test_a_long_broken_stretch_is_not_walked_through():
    script = Script({"a": {"c3": 1.2}}, broken=[f"c{it}" for it in range(18, 47)])
    assert script.run() == {culprit(3)}
    assert len(script.calls) < 22


def test_creep_is_one_range_and_no_commit():
    script = Script({"a": {f"c{it}": 1.012 for it in range(17, 33)}})
    assert script.run() == {("a", Kind.CREEP, "c16", "c32")}
    assert script.findings[0].judgement.change == pytest.approx(1.012**16 - 1)


def test_creep_beside_a_culprit_is_what_is_left_over():
    script = Script({"a": {"c2": 1.2, "c20": 1.04, "c50": 1.04}})
    assert script.run() == {culprit(2), ("a", Kind.CREEP, "c0", "c64")}
    assert script.findings[-1].judgement.change == pytest.approx(1.04**2 - 1)


def test_an_inconclusive_range_is_searched_but_an_inconclusive_commit_is_not_named():
    assert Script({"a": {"c5": 1.1}}, blurred=[("c0", "c32"), ("c0", "c16")]).run() == {culprit(5)}
    assert Script({"a": {"c5": 1.1}}, blurred=[("c4", "c5")]).run() == {("a", Kind.UNCONFIRMED, "c4", "c6")}


def test_doubt_beside_a_culprit_is_kept():
    blurred = [("c32", "c64"), ("c32", "c48"), ("c32", "c40"), ("c32", "c36"), ("c32", "c34"), ("c32", "c33")]
    found = Script({"a": {"c5": 1.1, "c33": 1.1}}, blurred=blurred).run()
    assert found == {culprit(5), ("a", Kind.UNCONFIRMED, "c32", "c33")}


def test_doubt_is_not_called_creep():
    script = Script({"a": {"c5": 1.02, "c50": 1.04}}, blurred=[("c0", "c32")])
    assert script.run() == {("a", Kind.UNCONFIRMED, "c0", "c64")}


def test_one_case_may_have_a_culprit_for_each_figure():
    script = Script({"a": {"c9": 1.1}}, graphs=["c10"])
    assert script.run() == {culprit(9), culprit(10)}
    assert [each.figure for each in script.findings] == ["time", "graphs"]


def test_tracked_figures_compile_time_and_time_each_get_their_culprit():
    class Read(Script):
        """Accuracy falls at c9, where the time rises too. Compiling takes longer from c40, and `luck` is noise."""

        def judge(self, base, head, case):
            timed, tracked = super().judge(base, head, case), TrackedEvidence(0.05)
            for server in range(12):
                sides = (
                    {
                        "accuracy": Tracked(0.6 if int(commit[1:]) >= 9 else 0.8, "higher"),
                        "compile_time": Tracked(9 if int(commit[1:]) >= 40 else 5, "lower"),
                        "luck": Tracked(1 + (commit == head) * (-1) ** server, "lower"),
                    }
                    for commit in (base, head)
                )
                tracked.add(*sides, server, 1)
            found = tracked.assessments.values()
            verdict = min(timed.verdict, *(each.verdict for each in found), key=lambda each: each.rank)
            losses = tuple(loss for each in found if each.verdict is verdict for loss in each.losses)
            return msgspec.structs.replace(timed, verdict=verdict, losses=losses, time_verdict=timed.verdict)

    script = Read({"a": {"c9": 1.1}})
    script.run()
    named = {(it.figure, it.line[-1]): move_of(it.figure, it.judgement).change for it in script.findings if it.is_sure}
    assert named == pytest.approx({("accuracy", "c9"): -0.25, ("time", "c9"): 0.1, ("compile_time", "c40"): 0.8})
    assert {it.figure for it in script.findings if not it.is_sure} == {"luck"}
    assert len(script.calls) == 22, "a figure that is only noisy is not followed"


# The branch leaves c1, takes in c2 at `back`, and is merged at `merge`.
MERGED = {
    **{"c1": ["c0"], "c2": ["c1"], "b1": ["c1"], "back": ["b1", "c2"], "b2": ["back"], "c3": ["c2"]},
    **{"merge": ["c3", "b2"], "c4": ["merge"]},
}


def test_it_descends_into_a_guilty_merge_and_blames_the_main_line_once():
    script = Script({"a": {"b2": 1.1, "c2": 1.3}}, MERGED)
    assert script.run() == {("a", Kind.CULPRIT, "back", "b2"), culprit(2)}
    assert [each.merges for each in script.findings] == [(), ("merge",)]


@pytest.mark.parametrize(
    ("factors", "broken", "inside"),
    [
        ({"merge": 1.1}, (), []),
        ({"b1": 1.04, "b2": 1.04}, (), [Kind.CREEP]),
        ({"b1": 1.1}, ["b1"], [Kind.BROKEN]),
        ({"b1": 1.1}, ["b2"], [Kind.BROKEN]),
    ],
)
def test_a_merge_is_the_culprit_where_no_commit_of_its_branch_is(factors, broken, inside):
    script = Script({"a": factors}, MERGED, broken=broken)
    assert script.run() == {("a", Kind.CULPRIT, "c3", "merge")}
    assert [each.kind for each in script.findings[0].inside] == inside
    ends = {"a": script.judge("c0", "c4", "a")}
    assert Bisection("c0", "c4", False, 5, ends, script.findings, {}, {}, []).is_complete == (not broken)


def test_a_merge_that_adds_to_its_branchs_slowdown_is_named_too():
    script = Script({"a": {"b2": 1.06, "merge": 1.5}}, MERGED)
    assert script.run() == {("a", Kind.CULPRIT, "back", "b2"), ("a", Kind.CULPRIT, "c3", "merge")}
    assert [each.judgement.change for each in script.findings] == pytest.approx([0.06, 0.5])


def test_a_merges_figure_is_not_blamed_on_a_commit_that_moved_another():
    class Resolved(Script):
        def judge(self, base, head, case):
            found = super().judge(base, head, case)
            if "merge" in self.graph.ancestors(head) - self.graph.ancestors(base):
                return msgspec.structs.replace(found, losses=(*found.losses, Loss("peak_memory", 1, 3)))
            return found

    script = Resolved({"a": {}}, MERGED, graphs=["b2"])
    script.run()
    assert [(each.figure, each.line[-1]) for each in script.findings] == [("graphs", "b2"), ("peak_memory", "merge")]


def test_good_may_be_on_a_merged_branch():
    parents = {"c1": ["c0"], "c2": ["c1"], "merge": ["c2", "b1"], "c3": ["merge"]}
    assert Script({"a": {"c2": 1.1}}, parents, good="b1").run() == {culprit(2)}


@pytest.mark.parametrize(
    ("loss", "forwards", "backwards"),
    [
        (Loss("graphs", 0, 1), (None, None), (-1, None)),
        (Loss("score", -2, -4, 0.5), (-1, (-1.25, -0.75)), (0.5, (0.375, 0.625))),
    ],
)
def test_a_figure_may_be_zero_or_below(loss, forwards, backwards):
    found = Judgement(Verdict.REGRESSED, change=0.01, losses=(loss,))
    assert move_of(loss.figure, found)[1:3] == forwards
    assert move_of(loss.figure, found, backwards=True)[1:3] == backwards


@pytest.mark.parametrize(
    ("figure", "moves", "rest"),
    [
        ("peak_memory", {10: 0.03, 20: 0.5, 40: 0.03}, 0.06),
        ("peak_memory", {10: 0.01, 20: 0.5, 40: 0.01}, None),
        ("accuracy", {10: -0.03, 20: -0.5, 40: -0.03}, -0.06),
        ("accuracy", {20: -0.1, 40: -0.2}, None),
    ],
)
def test_creep_beside_a_culprit_is_found_in_any_figure(figure, moves, rest):
    def judge(base, head):
        before, after = (1e8 * (1 + sum(moves[at] for at in moves if at <= int(it[1:]))) for it in (base, head))
        losses = (Loss(figure, before, after),) if abs(after - before) > 5e6 else ()
        return {"a": Judgement(Verdict.REGRESSED if losses else Verdict.UNCHANGED, threshold=0.05, losses=losses)}

    findings = Search(Graph("c0", "c64", LINE), lambda base, head, *_: judge(base, head)).run(judge("c0", "c64"))
    assert (Kind.CULPRIT, "c20") in [(each.kind, each.line[-1]) for each in findings]
    creep = [move_of(figure, each.judgement).change for each in findings if each.kind is Kind.CREEP]
    assert creep == ([pytest.approx(rest)] if rest else [])

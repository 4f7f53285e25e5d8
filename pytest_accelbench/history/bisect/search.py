"""The search. It is pure: it knows commits by name, and asks a function to compare them.

A range that got worse is split, and both halves are compared. That takes twice the comparisons of `git bisect`, but it
finds every culprit, it tells a culprit from creep, and its last comparison is of a commit with its parent.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence

from ...report.schema import Judgement
from ...results import Loss, Verdict
from ..followed import COUNTED, TIME
from .findings import Finding, Kind, figures
from .graph import Graph

Judgements = Mapping[str, Judgement]
#: Judges each of the cases at the second commit against the first. The last argument is how many commits are left.
Compare = Callable[[str, str, Sequence[str], int], Judgements]
Line = Sequence[str]


class Search:
    def __init__(self, graph: Graph, compare: Compare) -> None:
        self._graph = graph
        self._compare = compare
        #: The lines that are still to be searched.
        self._open: list[Line] = []
        #: Why a case could not be measured at a commit.
        self.broken: dict[tuple[str, str], str] = {}

    def run(self, ends: Judgements) -> list[Finding]:
        """Find where the cases that are worse at the bad end than at the good one got so."""
        line = self._graph.main_line()
        worse = _with(Verdict.REGRESSED, ends)
        found = self._narrow(line, worse, frozenset())
        rests = (_rest(whole, _of(whole.case, found)) for whole in _findings(Kind.CREEP, line, worse))
        return [*found, *filter(None, rests)]

    def _judge(self, line: Line, cases: Sequence[str], searched: Line) -> Judgements:
        left = {commit for each in (*self._open, searched) for commit in each[1:]}
        return self._compare(line[0], line[-1], cases, len(left)) if cases else {}

    def _narrow(self, line: Line, judged: Judgements, present: frozenset[str]) -> list[Finding]:
        """Explain `judged`, which is of the line's two ends. On a branch, `present` is what it was merged into."""
        if len(line) == 2:
            return self._at_commit(line, judged, present)
        findings, unsplit = [], dict(judged)
        for middle in _middles(len(line)):
            halves = line[: middle + 1], line[middle:]
            cases = [case for case in unsplit if (case, line[middle]) not in self.broken]
            first = self._measurable(self._judge(halves[0], cases, line), line[middle])
            second = self._measurable(self._judge(halves[1], list(first), line), line[middle])
            first = {case: first[case] for case in second}
            inner = self._in_halves(halves, (first, second), present)
            for case in second:
                findings += _summed_up(case, line, unsplit.pop(case), _of(case, inner), (first[case], second[case]))
            if not unsplit:
                break
        return findings + _findings(Kind.BROKEN, line, unsplit)

    def _measurable(self, judged: Judgements, commit: str) -> Judgements:
        self.broken |= {(case, commit): it.reason for case, it in judged.items() if not it.verdict.compared}
        return {case: found for case, found in judged.items() if found.verdict.compared}

    def _in_halves(
        self, halves: Sequence[Line], judged: Sequence[Judgements], present: frozenset[str]
    ) -> list[Finding]:
        findings, followed = [], []
        for half, found in zip(halves, judged, strict=True):
            if suspects := {case: each for case, each in found.items() if _is_suspect(each)}:
                followed.append((half, suspects))
            doubts = {case: each for case, each in _with(Verdict.INCONCLUSIVE, found).items() if case not in suspects}
            findings += _findings(Kind.UNCONFIRMED, half, doubts)
        self._open += [half for half, _ in reversed(followed)]
        for half, suspects in followed:
            self._open.pop()
            findings += self._narrow(half, suspects, present)
        return findings

    def _at_commit(self, line: Line, judged: Judgements, present: frozenset[str]) -> list[Finding]:
        parent, commit = line
        guilty = _with(Verdict.REGRESSED, judged)
        findings = _findings(Kind.CULPRIT, line, guilty)
        findings += _findings(Kind.UNCONFIRMED, line, _with(Verdict.INCONCLUSIVE, judged))
        if len(self._graph.parents[commit]) == 1:
            return findings
        present = present | self._graph.ancestors(parent)
        branches = list(self._graph.branches(commit, present))
        is_on_branch = commit not in self._graph.main_line()
        if is_on_branch and not branches:
            return [dataclasses.replace(each, kind=Kind.INHERITED) for each in findings]
        inner, closed = [], []
        for branch in branches:
            ends = self._judge(branch, list(guilty), branch)
            inner += self._narrow(branch, {case: it for case, it in ends.items() if _is_suspect(it)}, present)
            closed += _findings(Kind.BROKEN, branch, {it: guilty[it] for it in ends if not ends[it].verdict.compared})
        return [each for it in findings for each in _through_merge(it, _of(it.case, inner), _of(it.case, closed))]


def _middles(length: int) -> list[int]:
    """Return a line's inner places in the order to try them. Broken commits come in runs, so the steps double first."""

    def order(place: int) -> tuple[bool, int]:
        distance = abs(place - length // 2)
        return distance.bit_count() > 1, distance

    return sorted(range(1, length - 1), key=order)


def _with(verdict: Verdict, judged: Judgements) -> Judgements:
    return {case: found for case, found in judged.items() if found.verdict is verdict}


def _findings(kind: Kind, line: Line, judged: Judgements) -> list[Finding]:
    return [Finding(case, figure, kind, line, found) for case, found in judged.items() for figure in figures(found)]


def _of(case: str, findings: Collection[Finding]) -> list[Finding]:
    return [each for each in findings if each.case == case]


def _is_suspect(found: Judgement) -> bool:
    """A range that is inconclusive may hold a commit that is not."""
    if found.verdict is Verdict.INCONCLUSIVE:
        is_slower = TIME in figures(found) and (found.change or 0) >= (found.threshold or 0) / 2
        return is_slower or any(loss.is_past_threshold for loss in found.losses)
    return found.verdict is Verdict.REGRESSED


def _summed_up(
    case: str, line: Line, whole: Judgement, inner: Sequence[Finding], halves: Sequence[Judgement]
) -> list[Finding]:
    """Return what a range comes to, given what was found in its halves."""
    findings = list(inner)
    for figure in figures(whole) if whole.verdict is Verdict.REGRESSED else ():
        own = [each for each in inner if each.figure == figure]
        sure = [each for each in own if each.is_sure]
        is_spread = all(_grew(figure, each) for each in halves) and all(_is_plain_creep(each) for each in own)
        if is_spread or not sure:
            kind = own[0].kind if own else Kind.CREEP
            findings = [each for each in findings if each.figure != figure] + [Finding(case, figure, kind, line, whole)]
    return findings


def _grew(figure: str, found: Judgement) -> bool:
    if found.verdict is Verdict.REGRESSED and figure in figures(found):
        return True
    return figure == TIME and found.interval is not None and found.interval[0] > 0


def _is_plain_creep(found: Finding) -> bool:
    return found.kind is Kind.CREEP and not found.merges


def _through_merge(merge: Finding, inner: Sequence[Finding], closed: Sequence[Finding]) -> list[Finding]:
    """Return the commits on a guilty merge's branches that account for it, and the merge for what they leave.

    `closed` are the branches that could not be searched, as an end of theirs does not run.
    """
    own = [each for each in inner if each.figure == merge.figure and each.kind is not Kind.INHERITED]
    unsearched = [each for each in closed if each.figure == merge.figure]
    if not any(each.kind is Kind.CULPRIT for each in own):
        return [dataclasses.replace(merge, inside=[*own, *unsearched])]
    found = [dataclasses.replace(each, merges=(merge.line[-1], *each.merges)) for each in own]
    if rest := _rest(merge, own):
        found.append(dataclasses.replace(rest, kind=Kind.CULPRIT, inside=unsearched))
    return found


def _rest(whole: Finding, found: Sequence[Finding]) -> Finding | None:
    """Return the part of one figure's whole change that the findings inside it surely leave unexplained."""
    parts = [each.judgement for each in found if each.figure == whole.figure]
    if whole.figure == TIME:
        rest = _rest_of_time(whole.judgement, parts)
    else:
        rest = _rest_of_loss(whole.figure, whole.judgement, parts)
    return Finding(whole.case, whole.figure, Kind.CREEP, whole.line, rest, is_rest=True) if rest else None


def _rest_of_time(whole: Judgement, parts: Sequence[Judgement]) -> Judgement | None:
    logs, squares = [], 0.0
    for each in (whole, *parts):
        if each.change is None or not each.interval or each.figure != whole.figure:
            return None
        logs.append(math.log1p(each.change))
        squares += ((math.log1p(each.interval[1]) - math.log1p(max(each.interval[0], -0.99))) / 2) ** 2
    rest, margin = logs[0] - sum(logs[1:]), math.sqrt(squares)
    if rest <= margin or math.expm1(rest) < (whole.threshold or 0):
        return None
    interval = math.expm1(rest - margin), math.expm1(rest + margin)
    return Judgement(Verdict.REGRESSED, change=math.expm1(rest), interval=interval, figure=whole.figure)


def _rest_of_loss(figure: str, whole: Judgement, parts: Sequence[Judgement]) -> Judgement | None:
    """A verdict does not hold a tracked figure's own threshold, so any sure remainder of such a figure counts."""
    total, *explained = (loss for each in (whole, *parts) for loss in each.losses if loss.figure == figure)
    after = total.after - sum(each.after - each.before for each in explained)
    margin = math.hypot(*(each.margin or 0 for each in (total, *explained)))
    rest = (after - total.before) * math.copysign(1, total.after - total.before)
    if rest <= margin or math.isclose(after, total.before):
        return None
    if figure in COUNTED and not COUNTED[figure].matters(total.before, after, whole.threshold or 0):
        return None
    return Judgement(Verdict.REGRESSED, losses=(Loss(figure, total.before, after, margin or None),))

"""The gate's core: from two trees and a selection to verdicts. It needs no pytest session."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from .._util.units import first_few
from ..options import Options
from ..report.schema import Judgement
from ..results import Verdict
from ..workers.group import Launch
from ..workers.leases import Lease
from ..workers.reports import RemoteResult
from .checkout.changes import Changes
from .checkout.launching import Selection, launches
from .checkout.new_tests import base_with_tests
from .checkout.provenance import Provenance
from .checkout.trees import ABSENT, Tree
from .controller import SideNeverStarted
from .devices import run_passes
from .evidence import Evidence
from .pool import Pairs
from .progress import Progress
from .protocol import BASE, HEAD, GatedTest, SideCollected
from .stats.sequential import Limits
from .verdict import after_second_chance, judgement, under_policy

NOTHING_COMPARED = (
    "The gate failed: nothing was compared. This is not a regression. "
    "Select benchmarks that both trees have and can run, or raise --accel-gate-time if they are inconclusive."
)


@dataclass(frozen=True)
class ComparedTest:
    #: How the test itself went in the head tree.
    result: RemoteResult
    #: Its keys in `Comparison.judgements`: one, or one for each implementation.
    cases: Sequence[str]


@dataclass(frozen=True)
class Comparison:
    #: What reports call the base.
    base: str
    #: By case id.
    judgements: Mapping[str, Judgement]
    #: By node id.
    tests: Mapping[str, ComparedTest]
    #: The git-ignored files that the base was given.
    copied: Sequence[str]
    #: The changed files, if no benchmark loaded any of them.
    unloaded: Sequence[str]
    #: Python and the distributions of which the sides had different versions, each as a phrase.
    versions: Sequence[str]
    #: The base selects no benchmark, and collects without error.
    base_is_empty: bool
    #: The base's submodules that this clone does not have.
    absent: Sequence[str] = ()

    def notes(self) -> list[str]:
        """Return what a reader should know about how the trees were run."""
        topics = {
            "the base ran with": self.versions,
            ABSENT: self.absent,
            "git-ignored files copied to the base (their sources are unchanged):": self.copied,
            "none of the changed files was loaded by these benchmarks:": self.unloaded,
        }
        return [f"{topic} {first_few(names, 8)}" for topic, names in topics.items() if names]

    @property
    def nothing_compared(self) -> bool:
        """No case reached a verdict, and that is not simply because the benchmarks are all new."""
        found = self.judgements.values()
        all_new = self.base_is_empty and {each.verdict for each in found} == {Verdict.NEW}
        verdicts = {each.second_chance or each.verdict for each in found}
        verdicts |= {each.time_verdict for each in found if each.time_verdict}
        return not (all_new or any(each.compared and each is not Verdict.INCONCLUSIVE for each in verdicts))


def compare(
    base: Tree, head: Tree, selection: Selection, *, lease: Lease | None = None, progress: Progress | None = None
) -> Comparison:
    """Judge each selected benchmark of `head` against `base`, or raise `CannotCompare`.

    The thresholds, the time limit and what fails come from the options of the selection's command.
    """
    options, changes = selection.launch.options, Changes(base, head)
    lease, progress = lease or Lease(print, after=1.0), progress or Progress()
    with _launched(changes, selection) as (both, provenance):
        tests, collected = selection.tests, {}
        if not tests:  # Even where the head is known to have no benchmarks, the base may have some.
            collected = Pairs(both, provenance, lease, progress.note).survey()
            tests = collected[HEAD].benchmarks if tests is None else tests
        evidence = [Evidence(test, _limits(test, options)) for test in tests]
        collected |= run_passes(evidence, both, provenance, lease, progress)
    judgements = {entry.id: judgement(entry, changes) for each in evidence for entry in each.entries.values()}
    copied, unloaded = provenance.copied, provenance.unloaded

    if again := _second_chances(evidence, changes):
        progress.note("second chance: the working tree's tests on the base's code, for what is new or incomparable")
        with base_with_tests(changes, {os.path.relpath(each.test.path, head.path) for each in again}) as mixed:
            mixed_changes = Changes(mixed, head)
            # That base may not load at all: the head's conftest can need what its code lacks.
            with _launched(mixed_changes, selection) as (both, provenance), suppress(SideNeverStarted):
                run_passes(again, both, provenance, lease, progress)
            for entry in (entry for each in again for entry in each.entries.values()):
                judgements[entry.id] = after_second_chance(judgements[entry.id], judgement(entry, mixed_changes))
            copied = [*copied, *provenance.copied]

    at_base, at_head = collected[BASE], {test.nodeid for test in collected[HEAD].benchmarks}
    gone = Judgement(Verdict.REMOVED, "the working tree has no such benchmark, or skips it", base=base.label)
    judgements |= {test.nodeid: gone for test in at_base.benchmarks if test.nodeid not in at_head}
    return Comparison(
        base.label,
        {name: under_policy(name, found, options) for name, found in judgements.items()},
        {
            each.test.nodeid: ComparedTest(each.result, [entry.id for entry in each.entries.values()])
            for each in evidence
            if each.result
        },
        copied,
        unloaded,
        _other_versions(collected),
        base_is_empty=not (at_base.benchmarks or at_base.errors),
        absent=base.absent,
    )


@contextmanager
def _launched(changes: Changes, selection: Selection) -> Iterator[tuple[Mapping[str, Launch], Provenance]]:
    with launches(changes.base, changes.head, selection) as both:
        provenance = Provenance(changes, selection.project)
        try:
            yield both, provenance
        finally:
            provenance.stop_watching()


def _limits(test: GatedTest, options: Options) -> Limits:
    return Limits(test.threshold or options.gate_threshold, options.gate_memory_threshold)


def _second_chances(evidence: Sequence[Evidence], changes: Changes) -> list[Evidence]:
    again = []
    for each in evidence:
        unmatched = (Verdict.NEW, Verdict.INCOMPARABLE)
        keys = [key for key, entry in each.entries.items() if entry.decision.verdict in unmatched]
        if keys and each.result and not each.result.failure and changes.files:
            again.append(Evidence(each.test, each.limits, only=keys))
    return again


def _other_versions(collected: Mapping[str, SideCollected]) -> list[str]:
    was, now = collected[BASE].versions, collected[HEAD].versions
    return [f"{name} {was[name]} (now {now[name]})" for name in was if now.get(name, was[name]) != was[name]]

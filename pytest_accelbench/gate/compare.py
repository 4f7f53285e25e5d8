"""The gate's core: from two trees and a selection to verdicts. It needs no pytest session."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from .._util.units import first_few
from ..options import Options
from ..report.schema import Judgement
from ..results import Verdict
from ..workers.assignments import WorkerKind
from ..workers.group import Launch
from ..workers.leases import Lease
from ..workers.reports import RemoteResult
from .checkout.changes import Changes
from .checkout.launching import Selection, launches
from .checkout.new_tests import base_with_tests
from .checkout.provenance import Provenance
from .checkout.trees import ABSENT, Tree
from .controller import SideController, SideNeverStarted
from .evidence.benchmarks import Benchmark
from .evidence.cases import CaseEvidence, Cause
from .evidence.counts import Limits
from .evidence.inputs import Basis
from .pool import Pool
from .progress import Progress
from .protocol import BASE, HEAD, Devices, GatedTest, SideCollected
from .scheduler import Scheduler
from .trace import tracing
from .verdict import judgement, under_policy, with_any_inputs, with_new_test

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
    #: No file differs between the trees.
    is_identical: bool = False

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
    with tracing(options.debug):
        with _sides(changes, selection, lease, progress) as sides:
            tests = selection.tests
            if not tests:  # Even where the head is known to have no benchmarks, the base may have some.
                sides.survey()
                tests = sides.collected[HEAD].benchmarks if tests is None else tests
            benchmarks = [Benchmark(test, _limits(test, options)) for test in tests]
            sides.run(benchmarks)
        collected, copied, unloaded = sides.collected, sides.provenance.copied, sides.provenance.unloaded
        cases = {case.id: case for each in benchmarks for case in each.cases.values()}
        judgements = {name: judgement(case, changes) for name, case in cases.items()}

        if again := _again(benchmarks if changes.files else (), Basis.NEW_TEST, _may_be_other_work):
            progress.note("running the working tree's tests on the base's code, for what is new or incomparable")
            with base_with_tests(changes, {os.path.relpath(each.test.path, head.path) for each in again}) as mixed:
                mixed_changes, chosen = Changes(mixed, head), {it.case(key).id for it in again for key in it.only or ()}
                with _sides(mixed_changes, selection, lease, progress) as sides:
                    try:
                        sides.run(again)
                    except SideNeverStarted as error:  # The head's conftest may need what the base's code lacks.
                        unloadable = Judgement(
                            Verdict.INCOMPARABLE, f"it does not load: {str(error).splitlines()[-1].strip()}"
                        )
                        judgements |= {
                            name: with_new_test(judgements[name], unloadable, same_obstacle=False) for name in chosen
                        }
                for case in (case for each in again for case in each.cases.values()):
                    first, second = judgements[case.id], judgement(case, mixed_changes)
                    judgements[case.id] = with_new_test(first, second, same_obstacle=case.cause is cases[case.id].cause)
                copied = [*copied, *sides.provenance.copied]

        def is_unmatched(case: CaseEvidence) -> bool:
            return case.cause in (Cause.OTHER_INPUTS, Cause.OTHER_SETTINGS) and not judgements[case.id].second_chance

        if again := _again(benchmarks, Basis.ANY_INPUTS, is_unmatched):
            progress.note("comparing each side's own test, although their inputs differ")
            with _sides(changes, selection, lease, progress) as sides:
                sides.run(again)
            for case in (case for each in again for case in each.cases.values()):
                judgements[case.id] = with_any_inputs(judgements[case.id], judgement(case, changes))

    at_base, at_head = collected[BASE], {test.nodeid for test in collected[HEAD].benchmarks}
    gone = Judgement(Verdict.REMOVED, "the working tree has no such benchmark, or skips it", base=base.label)
    judgements |= {test.nodeid: gone for test in at_base.benchmarks if test.nodeid not in at_head}
    return Comparison(
        base.label,
        {name: under_policy(name, found, options) for name, found in judgements.items()},
        {
            each.test.nodeid: ComparedTest(each.result, [case.id for case in each.cases.values()])
            for each in benchmarks
            if each.result
        },
        copied,
        unloaded,
        _other_versions(collected),
        base_is_empty=not (at_base.benchmarks or at_base.errors),
        absent=base.absent,
        is_identical=not changes.files,
    )


@dataclass
class _Sides:
    """Two trees that are ready to be run, and what their processes have collected and loaded so far."""

    launches: Mapping[str, Launch]
    provenance: Provenance
    lease: Lease
    progress: Progress
    collected: dict[str, SideCollected] = field(default_factory=dict)

    def survey(self) -> None:
        self.collected |= self._pool(()).survey()

    def run(self, benchmarks: Sequence[Benchmark]) -> None:
        """Collect evidence until no test is due."""
        pools = {devices: self._pool(devices) for devices in dict.fromkeys(each.test.devices for each in benchmarks)}
        limit, stop_watching = self.launches[HEAD].options.gate_time, self.provenance.stop_watching
        with ExitStack() as stack:
            for pool in pools.values():
                stack.callback(pool.abort)
            Scheduler(benchmarks, pools, limit, self.progress, once_all_have_run=stop_watching).run()
            for pool in pools.values():
                pool.close()
                self.collected |= pool.collected

    def _pool(self, devices: Devices) -> Pool:
        def new_side(name: str, kind: WorkerKind | None, hash_seed: int) -> SideController:
            launch = self.launches[name]
            launch = dataclasses.replace(launch, indices={**launch.indices, **dict(devices)})
            return SideController(name, launch, kind, self.provenance, hash_seed)

        lease = self.lease.for_a_thread() if devices else self.lease
        return Pool(new_side, self.provenance, lease, self.progress.note)


@contextmanager
def _sides(changes: Changes, selection: Selection, lease: Lease, progress: Progress) -> Iterator[_Sides]:
    with launches(changes.base, changes.head, selection) as both:
        provenance = Provenance(changes, selection.project, selection.started)
        try:
            yield _Sides(both, provenance, lease, progress)
        finally:
            provenance.stop_watching()


def _limits(test: GatedTest, options: Options) -> Limits:
    return Limits(test.threshold or options.gate_threshold, options.gate_memory_threshold)


def _may_be_other_work(case: CaseEvidence) -> bool:
    """Tell whether the base's own test may be hiding a slowdown, by not doing the same work as the head's."""
    if case.verdict is Verdict.UNCHANGED:
        return bool(case.inputs.other_values)
    return case.verdict in (Verdict.NEW, Verdict.INCOMPARABLE)


def _again(benchmarks: Sequence[Benchmark], basis: Basis, chooses: Callable[[CaseEvidence], bool]) -> list[Benchmark]:
    """Return the tests to compare on another basis, each for its chosen cases."""
    again = []
    for each in benchmarks:
        keys = [key for key, case in each.cases.items() if chooses(case)]
        if keys and each.result and not each.result.failure:
            again.append(Benchmark(each.test, each.limits, basis, keys))
    return again


def _other_versions(collected: Mapping[str, SideCollected]) -> list[str]:
    was, now = collected[BASE].versions, collected[HEAD].versions
    return [f"{name} {was[name]} (now {now[name]})" for name in was if now.get(name, was[name]) != was[name]]

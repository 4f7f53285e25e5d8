"""The gate's core: from two trees and a selection to verdicts. It needs no pytest session."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..report.schema import Judgement
from ..results import Verdict
from ..workers.leases import Lease
from ..workers.reports import RemoteResult
from .evidence import Evidence
from .launching import Selection, launch_in
from .passes import BASE, HEAD, Passes
from .progress import Progress
from .trees import Tree

_NOTHING_COMPARED = (
    "The gate failed: nothing was compared. This is not a regression. "
    "Select benchmarks that both trees have and can run."
)


@dataclass(frozen=True)
class ComparedTest:
    #: How the test itself went in the head tree.
    result: RemoteResult
    #: Its keys in `Comparison.judgements`: one, or one for each implementation.
    cases: Sequence[str]


@dataclass(frozen=True)
class Comparison:
    #: By case id.
    judgements: Mapping[str, Judgement]
    #: By node id.
    tests: Mapping[str, ComparedTest]
    #: Why the comparison fails as a whole, whatever its verdicts.
    problems: Sequence[str]


def compare(
    base: Tree, head: Tree, selection: Selection, *, lease: Lease | None = None, progress: Progress | None = None
) -> Comparison:
    """Judge each selected benchmark of `head` against `base`, or raise `CannotCompare`.

    The threshold, the time limit and what fails come from the options of the selection's command.
    """
    options = selection.launch.options
    base_launch, head_launch = launch_in(base, head, selection), launch_in(head, base, selection)
    base_launch = dataclasses.replace(base_launch, options=dataclasses.replace(options, profile=None))
    passes = Passes(base_launch, head_launch, lease or Lease(print, after=1.0), progress or Progress())
    tests = selection.tests
    if not tests:  # Even where the head is known to have no benchmarks, the base may have some.
        found = passes.survey()
        tests = found if tests is None else tests
    evidence = [Evidence(test, options.gate_threshold) for test in tests]
    passes.run(evidence, options.gate_time)

    judgements = {
        entry.id: entry.judgement(base.label, each.threshold, strict=options.gate_strict, accept=options.gate_accept)
        for each in evidence
        for entry in each.entries.values()
    }
    at_base, at_head = passes.collected[BASE], {test.nodeid for test in passes.collected[HEAD].benchmarks}
    gone = Judgement(Verdict.REMOVED, "the working tree has no such benchmark, or skips it", base=base.label)
    judgements |= {test.nodeid: gone for test in at_base.benchmarks if test.nodeid not in at_head}
    verdicts = {each.verdict for each in judgements.values()}
    all_new = verdicts == {Verdict.NEW} and not at_base.benchmarks and not at_base.errors
    return Comparison(
        judgements,
        {
            each.test.nodeid: ComparedTest(each.result, [entry.id for entry in each.entries.values()])
            for each in evidence
            if each.result
        },
        [] if all_new or any(verdict.compared for verdict in verdicts) else [_NOTHING_COMPARED],
    )

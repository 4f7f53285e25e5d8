"""`accelbench bisect`, from its arguments to its output."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ..._util.units import counted, first_few
from ...errors import BadValue
from ...gate.checkout.trees import git, subjects
from ...report import files
from ...report.cells import printable
from ...report.schema import Judgement
from ...results import Verdict
from .. import formats
from ..formats import Ending, short
from . import writers
from .builds import WORKING_TREE, Builds
from .comparer import Cases, Comparer
from .findings import Bisection, Finding
from .graph import Graph, between, repository_of
from .invocation import Invocation, collect
from .journal import Compared, Journal, contents
from .search import Search

# A search does not go on from figures that were taken with other values of these.
_SETTING_VARIABLES = ("PYTHON", "PYTEST_ADDOPTS", "OMP_", "MKL_", "MALLOC_", "CUDA_", "TORCH", "XLA_", "PJRT_")


def _say(text: str) -> None:
    print(f"accelbench: {printable(text)}", file=sys.stderr, flush=True)


def bisect(good: str, bad: str, args: Sequence[str], outputs: Sequence[str], *, better: bool, verbose: bool) -> Ending:
    if os.name != "posix":
        raise BadValue("bisect needs Linux or macOS, where the gate can stop the side that is not being timed.")
    for output in outputs:
        files.check(output, taken=())
    top = repository_of(Path.cwd())
    graph = between(top, good, bad)
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        invocation = collect(args, top)
        journal = _journal(invocation, graph, better)
        builds = Builds(invocation, stack, _say, verbose=verbose)
        try:
            found = _search(
                invocation, graph, Comparer(invocation, builds, journal, _say, better=better, verbose=verbose), better
            )
        except KeyboardInterrupt:
            if not (journal.entries and journal.is_kept):
                raise
            measured = counted(len(journal.entries), "comparison")
            raise KeyboardInterrupt(f"The same command goes on from the {measured} made so far.") from None
        except BadValue:
            journal.discard()
            raise
    renderers = {".md": writers.markdown, ".json": writers.as_json, ".csv": writers.as_csv, ".html": writers.page}
    formats.write(outputs, found, renderers)
    journal.discard()
    return Ending(0 if found.is_complete else 1, writers.terminal(found))


def _journal(invocation: Invocation, graph: Graph, better: bool) -> Journal:
    launch, top = invocation.selection.launch, invocation.selection.project
    outside = contents({file for file in invocation.benchmarks.values() if top not in file.parents})
    variables = sorted(each for each in launch.environment.items() if each[0].startswith(_SETTING_VARIABLES))
    journal = Journal(
        (graph.good, graph.bad, better, launch.cwd, launch.args, launch.options, outside, variables), _say
    )
    if journal.entries:
        _say(f"going on from the {counted(len(journal.entries), 'comparison')} of an interrupted search")
    return journal


def _search(invocation: Invocation, graph: Graph, comparer: Comparer, better: bool) -> Bisection:
    top = invocation.selection.project
    ends: dict[str, Judgement] = {}
    findings: list[Finding] = []
    stepped_over: dict[str, str] = {}
    notes = dict.fromkeys(invocation.problems)
    for cases, compared in _ends(invocation, graph, comparer, better):
        judged = {case: compared.judgements[case] for case in cases.tests}
        search = Search(graph, partial(comparer.judge, cases))
        findings += search.run(judged)
        ends |= judged
        stepped_over |= {commit: reason for (_, commit), reason in search.broken.items()}
        notes |= dict.fromkeys(compared.notes)
        if cases.source and judged:
            owner = cases.source if cases.source == WORKING_TREE else short(cases.source)
            notes[f"run with the tests of {owner} on each commit's code: {first_few(list(judged), 3)}"] = None
    if not ends:
        none = f"Neither {short(graph.bad)} nor the working tree has a benchmark that these arguments select."
        raise BadValue("\n".join([*invocation.problems, none]))
    if git(top, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no"):
        notes["uncommitted changes to the code were not measured"] = None
    named = {commit for each in findings for it in (each, *each.inside) for commit in (*it.line, *it.merges)}
    titles = subjects(top, {*named, *stepped_over})
    commits = len(graph.main_line()) - 1
    return Bisection(graph.good, graph.bad, better, commits, ends, findings, stepped_over, titles, list(notes))


def _ends(invocation: Invocation, graph: Graph, comparer: Comparer, better: bool) -> list[tuple[Cases, Compared]]:
    """Compare the two ends, and sort the cases by whose tests they have to run with."""
    compare = partial(comparer.compare, graph.good, graph.bad, len(graph.main_line()) - 1)
    compared = _or_refuse(compare())
    borrowed = {case: test for case, test in compared.tests.items() if compared.judgements[case].second_chance}
    uncommitted = {test: test for test in invocation.benchmarks if test not in compared.tests.values()}
    own = {case: compared.tests.get(case, case) for case in compared.judgements if case not in borrowed | uncommitted}
    groups = [(Cases(own), compared), (Cases(borrowed, graph.good if better else graph.bad), compared)]
    if uncommitted:
        compared = compare(Cases(uncommitted, WORKING_TREE), list(uncommitted))
        if compared.failure and (own or borrowed):
            compared = Compared(dict.fromkeys(uncommitted, Judgement(Verdict.INCOMPARABLE, compared.failure)))
        tests = {case: compared.tests.get(case, case) for case in _or_refuse(compared).judgements}
        groups.append((Cases(tests, WORKING_TREE), compared))
    return groups


def _or_refuse(compared: Compared) -> Compared:
    if compared.failure:
        raise BadValue(
            f"The two ends cannot be compared; the gate calls the one to start from the base. {compared.failure}"
        )
    return compared

"""Compare two commits with the gate, on some of the selected cases."""

import dataclasses
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ..._util.scratch import scratch_directory
from ..._util.units import counted, first_few
from ...errors import CannotCompare
from ...gate.checkout.trees import Tree
from ...gate.compare import compare
from ...gate.progress import Progress
from ...report import cells
from ...report.schema import Judgement
from ...results import Verdict
from ...workers.leases import Lease
from ..formats import short
from . import narrowing
from .builds import WORKING_TREE, Builds
from .invocation import Invocation
from .journal import Compared, Journal, contents, digest


@dataclasses.dataclass(frozen=True)
class Cases:
    """Cases that take their tests from one place."""

    #: The node id of each.
    tests: Mapping[str, str]
    #: The commit whose tests run on every commit's code, or `WORKING_TREE`. With `None`, each commit runs its own.
    source: str | None = None


class Comparer:
    def __init__(
        self,
        invocation: Invocation,
        builds: Builds,
        journal: Journal,
        say: Callable[[str], None],
        *,
        better: bool,
        verbose: bool,
    ) -> None:
        self._selection = invocation.selection
        self._builds = builds
        self._journal = journal
        self._say = say
        self._better = better
        self._verbose = verbose
        self._lease = Lease(say, after=1.0)

    def judge(self, cases: Cases, older: str, newer: str, chosen: Sequence[str], left: int) -> dict[str, Judgement]:
        """Give each chosen case a verdict. It is `incomparable` where a commit does not build or run."""
        compared = self.compare(older, newer, left, cases, {cases.tests[case] for case in chosen})
        absent = Judgement(Verdict.INCOMPARABLE, compared.failure or "it has no such benchmark")
        found = compared.judgements
        # A test that fails before its benchmark has one verdict, and none for each of its implementations.
        failed = {
            test: found[test] for test in cases.tests.values() if test in found and not found[test].verdict.compared
        }
        return {case: found.get(case) or failed.get(cases.tests[case], absent) for case in chosen}

    def compare(
        self, older: str, newer: str, left: int, cases: Cases | None = None, tests: Collection[str] | None = None
    ) -> Compared:
        """Compare these tests, or all that are selected."""
        source = cases and cases.source
        key = digest(older, newer, tests and sorted(tests), source, source == WORKING_TREE and self._working_code())
        if key not in self._journal.entries:
            what = counted(len(tests), "test") if tests else "the selected tests"
            self._say(f"{counted(left, 'commit')} left: comparing {short(older)}..{short(newer)} on {what}")
            started = time.monotonic()
            try:
                trees = [self._tree(commit, cases) for commit in (older, newer)]
                compared = self._run(*(trees[::-1] if self._better else trees), tests=tests)
            except CannotCompare as error:
                compared = Compared(failure=str(error))
            self._journal.add(key, compared)
            self._show(compared, time.monotonic() - started)
        return self._journal.entries[key]

    def _working_code(self) -> str:
        tree = self._builds.working_tree
        return contents(tree.path / name for name in tree.files if name.endswith(".py"))

    def _tree(self, commit: str, cases: Cases | None) -> Tree:
        if not (cases and cases.source):
            return self._builds.of(commit)
        files = (self._selection.rootdir.resolve() / test.partition("::")[0] for test in cases.tests.values())
        return self._builds.with_tests(
            commit, cases.source, {os.path.relpath(it, self._selection.project) for it in files}
        )

    def _run(self, *trees: Tree, tests: Collection[str] | None) -> Compared:
        (base, head), launch = trees, self._selection.launch
        with scratch_directory() as folder:
            if tests is not None:
                (folder / "tests").write_text(json.dumps(list(tests)))
            args = ["-p", narrowing.__name__, *launch.args]
            launch = dataclasses.replace(
                launch, args=args, environment={**launch.environment, narrowing.FOLDER: str(folder)}
            )
            selection = dataclasses.replace(self._selection, launch=launch)
            progress = Progress(sys.stderr.write, live=sys.stderr.isatty()) if self._verbose else None
            found = compare(base, head, selection, lease=self._lease, progress=progress)
            errors = _errors(folder)
        judgements = {case: _explained(case, each, errors) for case, each in found.judgements.items()}
        cases = {case: test for test, each in found.tests.items() for case in each.cases}
        for test in set(tests or ()) - {*cases.values(), *judgements}:
            judgements[test] = _explained(test, Judgement(Verdict.REMOVED), errors)
        notes = found.notes()
        if copied := sorted(self._builds.copied):
            notes.append(
                f"git-ignored files copied to each commit (their sources are unchanged): {first_few(copied, 8)}"
            )
        return Compared(judgements, cases, notes)

    def _show(self, compared: Compared, seconds: float) -> None:
        tally = Counter(each.verdict for each in compared.judgements.values())
        words = {Verdict.REGRESSED: "improved", Verdict.IMPROVED: "regressed"} if self._better else {}
        verdicts = ", ".join(f"{count} {words.get(verdict, verdict)}" for verdict, count in tally.items())
        self._say(f"  {(compared.failure or verdicts or 'no benchmarks').splitlines()[0]} ({seconds:.0f} s)")
        for case, found in compared.judgements.items() if self._verbose else ():
            self._say(f"  {case} {found.verdict} {cells.headline(found)} {cells.reason(found)}".rstrip())


def _errors(folder: Path) -> dict[str, str]:
    with suppress(FileNotFoundError):
        return dict(map(json.loads, (folder / "errors").read_text().splitlines()))
    return {}


def _explained(case: str, found: Judgement, errors: Mapping[str, str]) -> Judgement:
    """Put a verdict in the search's terms. The new test's counts, and a test that does not load is not removed."""
    if found.second_chance:
        return msgspec.structs.replace(found, verdict=found.second_chance)
    if found.verdict is not Verdict.REMOVED:
        return found
    for node, cause in errors.items():
        if case.startswith((f"{node}::", f"{node}/")):
            return Judgement(Verdict.INCOMPARABLE, f"{node} does not load: {cause}")
    return Judgement(Verdict.REMOVED, "the benchmark is absent or skipped")

"""The gate as a plugin: compare first, then report each benchmark as an ordinary test."""

import math
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from .._compat import pytest_benchmark
from .._compat.pytest import tear_down_fixtures
from ..report.collector import collect_results, payload_of
from ..results import SCHEMA
from ..workers.assignments import Assignment
from ..workers.group import Launch
from ..workers.reports import RemoteResult, replay
from ..workers.terminal import say
from . import trees as tree
from .comparison import Comparison
from .controller import launches
from .decision import Verdict
from .evidence import Entry, Evidence, change
from .imports import twin
from .side import is_benchmark

_NOTHING_COMPARED = (
    "The gate failed: nothing was compared. This is not a regression. "
    "Select benchmarks that both trees have and can run."
)


class Gate:
    def __init__(
        self,
        config: pytest.Config,
        launch: Launch,
        assignment_of: Callable[[pytest.Item], Assignment],
        thresholds: Mapping[str, float],
    ) -> None:
        if not pytest_benchmark.enabled(config) or (
            config.getoption("benchmark_skip") and not config.getoption("benchmark_only")
        ):
            raise tree.refusal("Benchmarks are off. Pass --benchmark-enable or --benchmark-only.")
        self._config = config
        self._launch = launch
        self._options = launch.options
        self._assignment_of = assignment_of
        self._thresholds = thresholds
        self._evidence: dict[pytest.Item, Evidence] = {}
        self._verdicts: dict[str, dict[str, Any]] = {}
        self._base = ""
        self._nothing_compared = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if not session.testsfailed or self._config.option.continue_on_collection_errors:
            try:
                with _interruptible():
                    self._compare(session)
            except KeyboardInterrupt:
                say(
                    self._config,
                    "accel-gate: interrupted before the comparison was over, so there is no verdict",
                )
                raise
        result = yield
        session.testsfailed += self._nothing_compared
        return result

    def _compare(self, session: pytest.Session) -> None:
        config, options = self._config, self._options
        evidence = {
            item: Evidence(item.nodeid, self._thresholds[item.nodeid]) for item in session.items if is_benchmark(item)
        }
        with tree.trees(options["gate"], config.rootpath, self._launch.cwd) as trees:
            self._base = trees.label + (f", in {options['gate_python']}" if options["gate_python"] else "")
            say(config, f"accel-gate: comparing the working tree with {self._base}")
            trial = Comparison(config, launches(config, self._launch, trees), self._assignment_of, evidence)
            if command := options["gate_setup"]:
                say(config, f"accel-gate: building the base: {command}")
                tree.set_up(command, Path(twin(str(config.rootpath), trees.head, trees.base)), partial(say, config))
            trial.run(options["gate_time"])
        self._evidence = evidence
        accepted = [*options["gate_accept"], *trees.accepted]
        for each in evidence.values():
            for entry in each.entries.values():
                entry.accepted = self._is_red(entry) and entry.is_accepted_by(accepted)
                self._verdicts[entry.id] = self._saved(entry, each.threshold)
        here = set(trial.selected["head"])
        for nodeid in (each for each in trial.selected["base"] if each not in here):
            gone = Entry(nodeid, Verdict("removed", "the working tree has no such benchmark, or skips it"))
            self._verdicts[nodeid] = self._saved(gone, None)
        names = {each["verdict"] for each in self._verdicts.values()}
        all_new = names == {"new"} and not trial.selected["base"] and not trial.base_errors
        self._nothing_compared = not (all_new or names - {"new", "removed", "incomparable"})
        if collector := collect_results(config):
            collector.add_verdicts(self._base, self._verdicts, [_NOTHING_COMPARED] * self._nothing_compared)

    def _is_red(self, entry: Entry) -> bool:
        return entry.verdict.name in ("regressed", *["inconclusive"] * self._options["gate_strict"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        evidence = self._evidence.get(item)
        if not (evidence and evidence.result):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._pass_judgement(evidence, evidence.result)
        replay(item, evidence.result)
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, None, None]:
        yield
        if nextitem in self._evidence:  # It has run elsewhere, and will not tear down what is set up here.
            tear_down_fixtures(item.session)

    def _pass_judgement(self, evidence: Evidence, result: RemoteResult) -> None:
        for row in (row for report in result.reports for row in payload_of(report).get("rows", ())):
            if verdict := self._verdicts.get(row["fullname"]):
                row["extra_info"].setdefault("accelbench", {"schema": SCHEMA})["gate"] = verdict
        lines = []
        for entry in evidence.entries.values():
            if self._is_red(entry) and not entry.accepted:
                which = f"{entry.id.rpartition('::')[2]}: " if len(evidence.entries) > 1 else ""
                lines.append(f"accel-gate: {which}{entry.verdict.name} {change(entry.verdict)}: {entry.verdict.reason}")
                lines += [f"  {line}" for line in (f"base: {self._base}", *entry.explanation())]
                lines.append(f"  If this is intended, add the commit trailer: Accel-Accept: {entry.id}")
        if lines and result.call and not result.failure:
            result.call.outcome, result.call.longrepr = "failed", "\n".join(lines)
            vars(result.call).pop("wasxfail", None)

    def _saved(self, entry: Entry, threshold: float | None) -> dict[str, Any]:
        verdict, (before, after) = entry.verdict, entry.times() or (None, None)
        return {
            "verdict": verdict.name,
            "reason": verdict.reason,
            "change": verdict.change,
            "interval": verdict.interval and list(verdict.interval),
            "pairs": verdict.pairs,
            "threshold": threshold,
            "accepted": entry.accepted,
            "fails": self._is_red(entry) and not entry.accepted,
            "base": self._base,
            "base_time": before,
            "head_time": after,
            "changes": [math.expm1(each.centre) for each in entry.replicates],
            "details": entry.causes() if verdict.name == "regressed" else [],
        }


@contextmanager
def _interruptible() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C, so that the children and the base tree are cleaned up."""

    def interrupt(number: int, _: object) -> None:
        raise KeyboardInterrupt(signal.Signals(number).name)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield

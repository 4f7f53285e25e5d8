"""A test's reports on their way between processes, and one verdict from those of several ranks."""

import builtins
import json
import sys
import warnings
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pytest

from ..errors import OutOfMemory
from ..report.collector import payload_of


class ReportRecorder:
    """A plugin that packs up what happens to one test."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._raised: list[type[BaseException]] = []
        self._warnings: list[tuple[str, str, str, int]] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, object, object]:
        self._raised += [call.excinfo.type] if call.excinfo else []
        return (yield)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            each = warning_message
            self._warnings.append((str(each.message), each.category.__name__, each.filename, each.lineno))

    def pack(self, reports: Sequence[pytest.TestReport]) -> dict[str, Any]:
        hook = self._config.hook
        plain = [hook.pytest_report_to_serializable(config=self._config, report=report) for report in reports]
        orderly = (AssertionError, pytest.fail.Exception, pytest.skip.Exception)
        outcome = {
            "reports": json.dumps(plain, default=str),  # record_property takes any object.
            "warnings": self._warnings,
            "failed": any(report.failed for report in reports),
            # After any other error, a rank may have left a collective half done.
            "orderly": all(issubclass(kind, orderly) for kind in self._raised),
            "out_of_memory": any(issubclass(kind, OutOfMemory | MemoryError) for kind in self._raised),
        }
        self._raised, self._warnings = [], []
        return outcome


@dataclass
class RemoteResult:
    reports: list[pytest.TestReport]
    warnings: list[tuple[str, str, str, int]] = field(default_factory=list)
    #: The processes are fit to run another test.
    reusable: bool = False
    out_of_memory: bool = False

    @property
    def failure(self) -> pytest.TestReport | None:
        return next((report for report in self.reports if report.failed), None)

    @property
    def call(self) -> pytest.TestReport | None:
        """The test's own call report, which follows those of its subtests."""
        return next((report for report in reversed(self.reports) if report.when == "call"), None)


def failed(item: pytest.Item, why: str) -> RemoteResult:
    def report(when: Literal["setup", "call", "teardown"], text: str | None) -> pytest.TestReport:
        keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
        return pytest.TestReport(item.nodeid, item.location, keywords, "failed" if text else "passed", text, when)

    return RemoteResult([report("setup", None), report("call", why), report("teardown", None)])


def merge(item: pytest.Item, outcomes: Sequence[dict[str, Any] | str], label: str) -> RemoteResult:
    """Return one result from each rank's outcome, or from the sentence that says why it has none."""
    ranks = [each if isinstance(each, str) else _unpack(item.config, each) for each in outcomes]
    states = [_state(each) for each in ranks]
    first = ranks[0]
    if isinstance(first, RemoteResult) and len(set(states)) == 1:
        orderly = len(ranks) == 1 or all(each["orderly"] for each in outcomes if isinstance(each, dict))
        first.reusable = orderly and all(each.reusable for each in ranks if isinstance(each, RemoteResult))
        return first
    if isinstance(first, str) and len(ranks) == 1:
        result = failed(item, f"{label} {first}")
    else:
        lines = sorted(enumerate(states), key=lambda entry: _blame(ranks[entry[0]]))
        text = "\n".join(f"rank {rank} {state}" for rank, state in lines)
        done = {rank: each for rank, each in enumerate(ranks) if isinstance(each, RemoteResult)}
        details = [f"On rank {rank}:\n{each.failure.longreprtext}" for rank, each in done.items() if each.failure]
        result = failed(item, "\n\n".join([text, *details]))
        result.reports[1].sections = [
            (f"{title} on rank {rank}", content)
            for rank, each in done.items()
            for title, content in each.reports[-1].sections
        ]
        result.out_of_memory = any(each.out_of_memory for each in done.values())
    # The system ends a process with SIGKILL when the host has no memory left.
    result.out_of_memory |= any(state.startswith("died from SIGKILL") for state in states)
    return result


def headline(report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longreprtext).strip().partition("\n")[0]


def _state(rank: RemoteResult | str) -> str:
    if isinstance(rank, str):
        return rank
    if rank.failure:
        return f"failed: {headline(rank.failure)}"
    return "skipped the test" if any(report.skipped for report in rank.reports) else "reached the end of the test"


def _blame(rank: RemoteResult | str) -> int:
    """Order ranks so that the likely cause comes first, and those that only waited for it last."""
    state = _state(rank)
    if state.startswith(("died", "exited", "stopped")):
        return 0
    if state.startswith("failed"):
        return 3 if any(word in state.lower() for word in ("timed out", "timeout", "by peer")) else 1
    return 2


def _unpack(config: pytest.Config, outcome: dict[str, Any]) -> RemoteResult:
    reports = []
    for data in json.loads(outcome["reports"]):
        # JSON has no tuples, and pytest tells a skip's reason by its being one.
        data |= {name: tuple(data[name]) for name in ("longrepr", "location") if isinstance(data[name], list)}
        data |= {name: [tuple(each) for each in data[name]] for name in ("sections", "user_properties")}
        reports.append(config.hook.pytest_report_from_serializable(config=config, data=data))
    if outcome.get("rows") and not outcome["failed"]:
        payload_of(reports[-1])["rows"] = outcome["rows"]
    return RemoteResult(reports, outcome["warnings"], not outcome.get("poisoned"), outcome["out_of_memory"])


def replay(item: pytest.Item, result: RemoteResult) -> None:
    """Report a test that ran elsewhere as if it had run here. `logstart` is the caller's."""
    for message, name, filename, line in result.warnings:
        category = getattr(builtins, name, None) or getattr(pytest, name, None) or type(name, (Warning,), {})
        recorded = warnings.WarningMessage(message, category, filename, line)
        details = {"warning_message": recorded, "when": "runtest", "nodeid": item.nodeid, "location": None}
        item.ihook.pytest_warning_recorded.call_historic(kwargs=details)
    if item.config.getoption("capture", None) == "no":  # A child always captures.
        sys.stdout.write(result.reports[-1].capstdout)
        sys.stderr.write(result.reports[-1].capstderr)
        for report in result.reports:
            report.sections = [each for each in report.sections if not each[0].startswith("Captured std")]
    for report in result.reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

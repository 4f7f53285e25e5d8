"""A test's reports on their way between processes, and one result from those of several ranks."""

import builtins
import json
import sys
import warnings
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Literal

import pytest

from .._util.shortages import is_device_taken, is_out_of_memory
from ..errors import OutOfMemory
from .messages import Failure, Finished, Lost, RecordedWarning
from .payload import Payload


class ReportRecorder:
    """A plugin that packs up what happens to one test."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._raised: list[type[BaseException]] = []
        self._out_of_memory = self._device_taken = False
        self._warnings: list[RecordedWarning] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, object, object]:
        if call.excinfo:
            error = call.excinfo.value
            self._raised.append(type(error))
            self._out_of_memory |= isinstance(error, OutOfMemory) or is_out_of_memory(error)
            self._device_taken |= is_device_taken(error)
        return (yield)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            each = warning_message
            self._warnings.append(
                RecordedWarning(str(each.message), each.category.__name__, each.filename, each.lineno)
            )

    def pack(self, reports: Sequence[pytest.TestReport]) -> Finished:
        hook = self._config.hook
        plain = [hook.pytest_report_to_serializable(config=self._config, report=report) for report in reports]
        orderly = (AssertionError, pytest.fail.Exception, pytest.skip.Exception)
        finished = Finished(
            reports=json.dumps(plain, default=str),  # record_property takes any object.
            failure=next((_failure(report) for report in reports if report.failed), None),
            skipped=any(report.skipped for report in reports),
            sections=reports[-1].sections if reports else (),
            warnings=self._warnings,
            orderly=all(issubclass(kind, orderly) for kind in self._raised),
            out_of_memory=self._out_of_memory,
            device_taken=self._device_taken,
        )
        self._raised, self._warnings = [], []
        self._out_of_memory = self._device_taken = False
        return finished


def _failure(report: pytest.TestReport) -> Failure:
    crash = getattr(report.longrepr, "reprcrash", None)
    return Failure(_first_line(str(crash.message) if crash else report.longreprtext), report.longreprtext)


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


@dataclass(frozen=True)
class RemoteResult:
    """How a test went in a child, or on all of its ranks."""

    #: The run to report. `None` if there is none, or the ranks disagree: then `failure` says what happened.
    finished: Finished | None
    failure: Failure | None
    sections: Sequence[tuple[str, str]] = ()
    #: The processes are fit to run another test.
    reusable: bool = False
    out_of_memory: bool = False
    device_taken: bool = False


def failed(why: str, *, reusable: bool = False) -> RemoteResult:
    return RemoteResult(None, Failure(_first_line(why), why), reusable=reusable)


def merge(ranks: Sequence[Finished | Lost], label: str) -> RemoteResult:
    """Return one result from those of each rank. `label` names a lone process in a sentence about its loss."""
    first = ranks[0]
    done = {rank: each for rank, each in enumerate(ranks) if isinstance(each, Finished)}
    out_of_memory = any(each.killed if isinstance(each, Lost) else each.out_of_memory for each in ranks)
    taken = any(each.device_taken for each in done.values())
    if isinstance(first, Finished) and len(set(map(_state, ranks))) == 1:
        orderly = len(ranks) == 1 or all(each.orderly for each in done.values())
        reusable = orderly and not any(each.poisoned for each in done.values())
        return RemoteResult(first, first.failure, reusable=reusable, out_of_memory=out_of_memory, device_taken=taken)
    if len(ranks) == 1:
        text = f"{label} {_state(first)}"
    else:
        by_blame = sorted(enumerate(ranks), key=lambda entry: _blame(entry[1]))
        states = "\n".join(f"rank {rank} {_state(each)}" for rank, each in by_blame)
        details = [f"On rank {rank}:\n{each.failure.text}" for rank, each in done.items() if each.failure]
        text = "\n\n".join([states, *details])
    sections = [(f"{title} on rank {rank}", content) for rank, each in done.items() for title, content in each.sections]
    return RemoteResult(
        None, Failure(_first_line(text), text), sections, out_of_memory=out_of_memory, device_taken=taken
    )


def _state(rank: Finished | Lost) -> str:
    if isinstance(rank, Lost):
        return rank.what
    if rank.failure:
        return f"failed: {rank.failure.headline}"
    return "skipped the test" if rank.skipped else "reached the end of the test"


def _blame(rank: Finished | Lost) -> int:
    """Order ranks so that the likely cause comes first, and those that only waited for it last."""
    if isinstance(rank, Lost):
        return 0 if rank.gone else 2
    if not rank.failure:
        return 2
    # gloo and nccl have no error class of their own for a peer that went away.
    waited = any(words in rank.failure.headline.lower() for words in ("timed out", "timeout", "by peer"))
    return 3 if waited else 1


def _unpack(item: pytest.Item, finished: Finished) -> list[pytest.TestReport]:
    config, reports = item.config, []
    for data in json.loads(finished.reports):
        data["nodeid"] = item.nodeid  # As xdist knows it.
        # JSON has no tuples, and pytest tells a skip's reason by its being one.
        data |= {name: tuple(data[name]) for name in ("longrepr", "location") if isinstance(data[name], list)}
        data |= {name: [tuple(each) for each in data[name]] for name in ("sections", "user_properties")}
        reports.append(config.hook.pytest_report_from_serializable(config=config, data=data))
    if finished.rows and not finished.failure:
        Payload(finished.rows).attach(reports[-1])
    return reports


def _reports(item: pytest.Item, result: RemoteResult) -> list[pytest.TestReport]:
    def passed(when: Literal["setup", "call", "teardown"]) -> pytest.TestReport:
        keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
        return pytest.TestReport(item.nodeid, item.location, keywords, "passed", None, when)

    if result.finished:
        reports = _unpack(item, result.finished)
    else:
        reports = [passed("setup"), passed("call"), passed("teardown")]
        reports[1].sections = list(result.sections)
    if result.failure and not any(report.failed for report in reports):
        calls = [report for report in reports if report.when == "call"]
        own = (calls or reports)[-1]  # The test's own report follows those of its subtests.
        own.outcome, own.longrepr = "failed", result.failure.text
        vars(own).pop("wasxfail", None)
    return reports


def replay(item: pytest.Item, result: RemoteResult) -> None:
    """Report a test that ran elsewhere as if it had run here. `logstart` is the caller's."""
    for message, name, filename, line in result.finished.warnings if result.finished else ():
        category = getattr(builtins, name, None) or getattr(pytest, name, None) or type(name, (Warning,), {})
        recorded = warnings.WarningMessage(message, category, filename, line)
        details = {"warning_message": recorded, "when": "runtest", "nodeid": item.nodeid, "location": None}
        item.ihook.pytest_warning_recorded.call_historic(kwargs=details)
    reports = _reports(item, result)
    if item.config.getoption("capture", None) == "no":  # A child always captures.
        sys.stdout.write(reports[-1].capstdout)
        sys.stderr.write(reports[-1].capstderr)
        for report in reports:
            report.sections = [each for each in report.sections if not each[0].startswith("Captured std")]
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

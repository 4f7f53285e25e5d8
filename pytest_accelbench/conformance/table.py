"""The table that a run ends with, and its exit status."""

import platform
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import pytest

from .._compat.pytest import TerminalReporter
from ..report.cells import printable
from . import software
from .outcomes import INCONCLUSIVE, LACKING, first_line

#: The properties of a test's report that the table reads.
DEVICE, FIGURE = "device", "figure"
_RESULTS = ("passed", "FAILED", INCONCLUSIVE, LACKING, "skipped", "not run")


def _title(item: pytest.Item) -> str:
    name, _, parameters = item.name.removeprefix("test_").removesuffix("]").partition("[")
    _, *shown = parameters.split("-")  # The first is the device.
    return name.replace("_", " ") + (f" ({', '.join(shown)})" if shown else "")


def _result(report: pytest.TestReport) -> tuple[str, str]:
    if report.passed:
        return "passed", str(dict(report.user_properties).get(FIGURE, ""))
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        message = first_line(crash.message if crash else report.longreprtext)
        return "FAILED", re.sub(r"^(Failed|pytest_accelbench[\w.]+): ", "", message)
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    reason = first_line(reason).removeprefix("Skipped: ")
    word, _, rest = reason.partition(": ")
    return (word, rest) if word in (LACKING, INCONCLUSIVE) else ("skipped", reason)


class Table:
    """A plugin. A check that is deselected or never reached is counted as not run."""

    def __init__(self, checks: Sequence[pytest.Item]) -> None:
        self._titles = {item.nodeid: _title(item) for item in checks}
        self._results: dict[str, tuple[str, str]] = {}
        self._device = "not opened"

    def _tally(self) -> Counter[str]:
        return Counter(self._results.get(nodeid, ("not run", ""))[0] for nodeid in self._titles)

    def _checked_nothing(self) -> bool:
        tally = self._tally()
        return not (tally["passed"] or tally["FAILED"])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.nodeid in self._titles and (report.when == "call" or not report.passed):
            self._device = str(dict(report.user_properties).get(DEVICE, self._device))
            if self._results.get(report.nodeid, ("", ""))[0] != "FAILED":
                self._results[report.nodeid] = _result(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        if report.nodeid in self._titles and report.skipped and (word := _result(report)[0]) != "skipped":
            return word, word[0], word.upper()
        return None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._results and self._checked_nothing():
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self._results:
            terminalreporter.section("conformance")
            for line in self._lines():
                terminalreporter.write_line(printable(line))

    def _lines(self) -> Iterator[str]:
        versions = ", ".join(f"{name} {version}" for name, version in software.installed().items())
        yield f"- Device: {self._device}"
        yield f"- Software: {versions}; {platform.system()} on {platform.machine()}"
        yield ""
        rows = [("Check", "Result", "Figure"), ("---", "---", "---")]
        rows += [(title, *self._results[nodeid]) for nodeid, title in self._titles.items() if nodeid in self._results]
        titles, results = (max(len(row[column]) for row in rows) for column in range(2))
        for title, result, figure in rows:
            yield "| {} | {} | {} |".format(title.ljust(titles), result.ljust(results), figure.replace("|", r"\|"))
        yield ""
        tally = self._tally()
        counts = ", ".join(f"{tally[result]} {result}" for result in _RESULTS if tally[result])
        if self._checked_nothing():
            yield f"{counts}. Nothing was checked, so the run fails."
        elif tally[INCONCLUSIVE]:
            yield f"{counts}. What is inconclusive is not proven. If it repeats on a quiet machine, do not trust it."
        else:
            yield f"{counts}."

"""Results travel on test reports. This plugin takes them off, in the process that reports to the user."""

from typing import Any, TypedDict

import pytest

from ..results import Row
from . import bridge
from .terminal import figures_table


class Parcel(TypedDict, total=False):
    rows: list[Row]
    #: Sentences for the summary, such as the device and versions. Each is shown once.
    notes: list[str]


def parcel_of(report: pytest.TestReport) -> Parcel:
    parcel: Parcel = vars(report).setdefault("accelbench", {})
    return parcel


class Collector:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._notes: dict[str, None] = {}
        self._figures: list[tuple[str, dict[str, Any]]] = []
        self._pending: dict[tuple[str, object], list[Row]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        parcel: Parcel = vars(report).pop("accelbench", {})
        self._notes |= dict.fromkeys(parcel.get("notes", ()))
        test = report.nodeid, getattr(report, "worker_id", None)
        if rows := parcel.get("rows"):
            self._pending[test] = rows
        if report.when == "teardown":
            rows = self._pending.pop(test, [])
            for row in rows if not report.failed else ():
                self._store(row)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Any:
        for rows in self._pending.values():  # Ctrl-C came during a teardown.
            for row in rows:
                self._store(row)
        return (yield)

    def _store(self, row: Row) -> None:
        bridge.store(self._config, row)
        figures = row["extra_info"].get("accelbench", {})
        if "median" in figures:
            self._figures.append((row["name"], figures))

    @pytest.hookimpl(tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._notes:
            return
        terminalreporter.section("accelbench")
        for line in self._notes:
            terminalreporter.write_line(line)
        if self._figures and not self._config.getoption("benchmark_quiet"):
            for line in ["", *figures_table(self._figures)]:
                terminalreporter.write_line(line)


def collect_results(config: pytest.Config) -> None:
    """Take results off the reports, unless this process only passes reports on."""
    plugins = config.pluginmanager
    passes_on = hasattr(config, "workerinput") or plugins.has_plugin("accelbench-child")
    if not (passes_on or plugins.has_plugin("accelbench-collector")):
        plugins.register(Collector(config), "accelbench-collector")

"""The plugin in a child process: it collects as its parent did, then runs the tests that it is sent."""

import gc
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from .._compat import pytest_benchmark
from .._compat.pytest import stop_writing_files
from .reports import ReportRecorder

# What the parent alone does, and what makes no sense without a terminal.
_OVERRIDES: dict[str, object] = {
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "cacheclear", "usepdb", "trace", "looponfail"), False),
    **dict.fromkeys(("stepwise", "stepwise_skip", "stepwise_reset"), False),
    **dict.fromkeys(("xmlpath", "benchmark_compare_fail", "report_log", "htmlpath"), None),
    "benchmark_compare": [],
    "numprocesses": 0,
    "maxfail": 0,
}
_NEVER = (2**30, 10, 10)


class Remote:
    #: Set by a subclass that lets the parent direct the sampling.
    directed: Any = None

    def __init__(self, channel: Any, job: dict[str, Any]) -> None:
        self.channel = channel
        self.job = job
        self._reports: list[pytest.TestReport] = []
        self._collection_errors: dict[str, str] = {}
        self._thresholds = gc.get_threshold()

    def run(self) -> None:
        # The entry point is blocked because it may be absent here, or belong to another copy.
        ours = ["-p", "no:accelbench", "-p", "pytest_accelbench.plugin", "--capture=fd"]
        args = list(self.job["args"])
        at = args.index("--") if "--" in args else len(args)
        self.__name__ = "accelbench-child"
        gc.set_threshold(*_NEVER)  # Looking for garbage is a fifth of importing torch, and finds next to none.
        pytest.main([*args[:at], *ours, *args[at:]], plugins=[self])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update({name: value for name, value in _OVERRIDES.items() if name in config.option})
        config.option.basetemp = self.job["basetemp"]
        return (yield)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        stop_writing_files(session.config)
        pytest_benchmark.write_nothing(session.config)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors[report.nodeid] = report.longreprtext

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        config, items = session.config, {item.nodeid: item for item in session.items}
        recorder = ReportRecorder(config)
        config.pluginmanager.register(recorder)
        gc.freeze()  # With the next line, this makes what was imported old, as collecting would have.
        gc.unfreeze()
        if gc.get_threshold() == _NEVER:
            gc.set_threshold(*self._thresholds)
        self.channel.send(("ready", self.inventory(session)))
        while (message := self.channel.receive())[0] == "run":
            config.hook.pytest_runtest_protocol(item=items[message[1]], nextitem=items.get(message[2]))
            reports, self._reports = self._reports, []
            self.channel.send(("done", {**recorder.pack(reports), **self.aftermath(config)}))
        gc.freeze()  # pytest collects garbage five times on its way out, and nobody would see what that finds.
        return True

    def inventory(self, session: pytest.Session) -> dict[str, Any]:
        return {"tests": [item.nodeid for item in session.items], "errors": self._collection_errors}

    def aftermath(self, config: pytest.Config) -> dict[str, Any]:
        poisoned = False
        if "torch" in sys.modules:
            from ..backends import registry

            poisoned = registry.poisoned()
        return {"rows": pytest_benchmark.take_own_rows(config), "poisoned": poisoned}

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Have the parent, which holds the lease, make it exclusive for a timed span."""
        self._ask("alone")
        yield
        self._ask("shared")

    def _ask(self, what: str) -> None:
        self.channel.send((what,))
        self.channel.receive()


def main(channel: Any, job: dict[str, Any]) -> None:
    Remote(channel, job).run()

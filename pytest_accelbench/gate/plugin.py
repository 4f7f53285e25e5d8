"""The gate as a plugin: compare first, then report each benchmark as an ordinary test."""

import dataclasses
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from .._compat import pytest_benchmark
from .._util.units import counted
from ..errors import CannotCompare
from ..report import cells
from ..report.collector import Collector
from ..report.schema import Judgement
from ..workers.controller import Controller
from ..workers.group import Launch
from ..workers.leases import lease_of
from ..workers.messages import Failure
from ..workers.reports import RemoteResult
from ..workers.terminal import say
from . import trees
from .comparison import ComparedTest, Comparison, compare
from .launching import Selection
from .messages import GatedTest
from .progress import Progress


def _refusal(problem: object) -> pytest.UsageError:
    return pytest.UsageError(f"--accel-gate could not compare, and this is not a regression. {problem}")


class Gate:
    def __init__(
        self,
        config: pytest.Config,
        launch: Launch,
        tests: Sequence[GatedTest],
        controller: Controller,
        collector: Collector,
    ) -> None:
        skipped = config.getoption("benchmark_skip") and not config.getoption("benchmark_only")
        if skipped or not pytest_benchmark.enabled(config):
            raise _refusal("Benchmarks are off. Pass --benchmark-enable or --benchmark-only.")
        self._config = config
        self._launch = launch
        self._tests = tests
        self._controller = controller
        self._collector = collector

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if session.testsfailed and not self._config.option.continue_on_collection_errors:
            return (yield)
        try:
            with _interruptible():
                base, comparison = self._compare()
        except CannotCompare as error:
            raise _refusal(error) from None
        except KeyboardInterrupt:
            say(self._config, "accel-gate: interrupted before the comparison was over, so there is no verdict")
            raise
        self._collector.add_verdicts(base, comparison.judgements, comparison.problems)
        for item in session.items:
            if test := comparison.tests.get(item.nodeid):
                self._controller.results[item] = _with_verdicts(test, comparison)
        result = yield
        session.testsfailed += len(comparison.problems)
        return result

    def _compare(self) -> tuple[str, Comparison]:
        config, options = self._config, self._launch.options
        assert options.gate
        with trees.against(options.gate, config.rootpath, self._launch.cwd) as (base, head, trailers):
            if options.gate_python:
                base = trees.Tree(base.path, f"{base.label}, in {options.gate_python}", options.gate_python)
            say(config, f"accel-gate: comparing the working tree with {base.label}")
            if command := options.gate_setup:
                say(config, f"accel-gate: building the base: {command}")
                rootdir = base.path / config.rootpath.resolve().relative_to(head.path)
                trees.set_up(command, rootdir, partial(say, config))
            options = dataclasses.replace(options, gate_accept=(*options.gate_accept, *trailers))
            launch = dataclasses.replace(self._launch, options=options)
            selection = Selection(launch, head.path, config.rootpath, list(config.args), self._tests)
            progress = Progress(self._write, verbose=config.get_verbosity() > 0)
            return base.label, compare(base, head, selection, lease=lease_of(config), progress=progress)

    def _write(self, text: str) -> None:
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            reporter.write(text, flush=True)


def _with_verdicts(test: ComparedTest, comparison: Comparison) -> RemoteResult:
    """Return the test's own result, failed if a verdict on it fails."""
    lines = []
    for case in test.cases:
        if (found := comparison.judgements[case]).fails:
            which = f"{case.rpartition('::')[2]}: " if len(test.cases) > 1 else ""
            change = cells.change(found.change, found.interval)
            lines.append(f"accel-gate: {which}{found.verdict} {change}: {found.reason}")
            lines += [f"  {line}" for line in explanation(found)]
            lines.append(f"  If this is intended, add the commit trailer: Accel-Accept: {case}")
    if not lines or test.result.failure:
        return test.result
    return dataclasses.replace(test.result, failure=Failure(lines[0], "\n".join(lines)))


def explanation(found: Judgement) -> Iterator[str]:
    yield f"base: {found.base}"
    if found.change is not None:
        times = f"{cells.time(found.base_time)} -> {cells.time(found.head_time)}"
        change = cells.change(found.change, found.interval)
        yield f"time: {times}, {change}, over {counted(found.pairs, 'process pair')}"
    yield from found.details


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

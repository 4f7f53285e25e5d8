"""The hooks around a running case. They are registered only once a run has one."""

import sys
import traceback
import zlib
from collections.abc import Generator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import pytest

from .._compat import pytest_benchmark as bridge
from .._util import patching
from ..backends.base import Backend
from ..collection import markers
from ..collection.budgets import breaches
from ..collection.cases import CASE, SPEC, cases_of
from ..errors import AccelError, BadValue, OutOfMemory
from ..measure.sampling import Turns
from ..options import options_of
from ..report.collector import collect_results, parcel_of
from ..results import Row
from ..workers.leases import lease_of
from ..workers.ranks import Ranks
from .context import Stage
from .scheduler import Seating, backend_of, is_spmd

__tracebackhide__ = True

_AXES = ("device", "mode", "precision", "compile")
_STAGE = pytest.StashKey[Stage]()


class Runner:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._options = options_of(config)
        self._child = config.pluginmanager.get_plugin("accelbench-child")
        self._lease = lease_of(config)
        self._stack = ExitStack()
        self._started: dict[Backend, Exception | None] = {}
        self._to_start: list[Backend] = []
        self._current: pytest.Item | None = None
        self.seating = Seating(config, self._lease, self._stack)
        self.ranks = Ranks(self._options.timeout, self._child.job.get("store") if self._child else None)
        self._stack.callback(self.ranks.leave)
        config.add_cleanup(self._stack.close)

    def arrange(self, items: list[pytest.Item]) -> None:
        self.seating.arrange(items)
        if self._child:  # It collects every test, but runs those of one kind.
            mine = [item for item in items if self.seating.seat_of(item).world.name == self._child.job["world"]]
        else:
            mine = [item for item in items if self.seating.seat_of(item).here]
        self._to_start = list(dict.fromkeys(filter(None, map(backend_of, mine))))

    def _start(self, backend: Backend) -> None:
        if backend in self._started:
            return
        self._started[backend] = None
        environment = dict(backend.environment(self.seating.indices.get(backend.id)))
        if backend is self.seating.spmd_here:
            environment |= backend.spmd_environment(None)
        try:
            self._stack.enter_context(patching.environment(environment))
            self._stack.enter_context(backend.started())
        except Exception as error:  # It fails that device's cases, not the test that happens to be first.
            self._started[backend] = error

    def _open_device(self, item: pytest.Item, backend: Backend, stack: ExitStack) -> Turns:
        self._start(backend)
        if error := self._started[backend]:
            raise error
        if item.stash[SPEC].marks.spmd and not is_spmd(item):
            raise AccelError("An spmd test cannot take its device from a fixture. Use ours, or parametrize it.")
        stack.enter_context(backend.opened(self.seating.index_of(backend, item)))
        slowest = self.ranks.join(backend) if self.seating.runs_on_ranks(item) else None
        if self._child:
            return Turns(self._child.alone, slowest, self._child.directed)
        return Turns(partial(self._lease.alone, self.seating.resources(backend, item)), slowest)

    def stage_of(self, item: pytest.Item) -> Stage:
        if _STAGE not in item.stash:
            if SPEC not in item.stash:  # It asked for a fixture only as it ran.
                try:
                    item.stash[SPEC] = cases_of(self._config).single(item)
                except BadValue as error:
                    raise AccelError(str(error)) from None
            self._current = item
            item.stash[_STAGE] = Stage(item.stash[SPEC], self._options, partial(self._open_device, item))
            item.stash[_STAGE].enter()
        return item.stash[_STAGE]

    def _close_stage(self) -> None:
        item, self._current = self._current, None
        if item:
            stage = item.stash[_STAGE]
            del item.stash[_STAGE]
            stage.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with self._lease.shared(self.seating.seat_of(item).used):
            try:
                return (yield)
            finally:
                self._close_stage()  # Ctrl-C skips the teardown.

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Runs after skip markers have had their say, and before any fixture or `setUpClass`."""
        while self._to_start:
            self._start(self._to_start.pop(0))
        if SPEC in item.stash:
            self.stage_of(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        """Give a shared fixture its own seed, so that a case's numbers do not depend on which case came first."""
        if self._current is None or fixturedef.scope == "function":
            return (yield)
        stage = self._current.stash[_STAGE]
        stage.seed(zlib.crc32(fixturedef.argname.encode()))
        try:
            return (yield)
        finally:
            stage.seed()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        try:
            result = yield
        except Exception as error:
            stage = item.stash.get(_STAGE, None)
            if not (stage and stage.backend and stage.backend.is_out_of_memory(error)):
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the tensors that filled the device.
            sys.last_traceback = None
            raise OutOfMemory(
                f"Out of memory on {stage.backend.id}. Use smaller inputs, such as --accel-size=small, or a lower "
                f"precision.\n{error}"
            ).with_traceback(error.__traceback__) from None
        if _STAGE in item.stash:
            self._check_budget(item.stash[_STAGE], markers.read(item).budget)  # A hook or fixture may have added one.
        return result

    def _check_budget(self, stage: Stage, limits: Mapping[str, float]) -> None:
        if not limits:
            return
        if not bridge.enabled(self._config):
            pytest.skip("accel_budget cannot be checked under --benchmark-disable")
        if not stage.measured:
            pytest.fail("accel_budget: the test measured nothing. Call accelbench(...) in it.", pytrace=False)
        lines = []
        for each in stage.measured:
            case = ", ".join(filter(None, [each.key, *(each.info[axis] for axis in _AXES)]))
            found = [f"accel_budget: {breach} ({case})" for breach in breaches(limits, each.info)]
            each.info["budget"] = "exceeded" if found else "met"
            lines += found
        if lines:
            stage.keeps_rows = True
            pytest.fail("\n".join(lines), pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        stage = item.stash.get(_STAGE, None)
        if stage and call.when == "call":
            parcel_of(report)["notes"] = stage.notes
            if stage.measured and (report.passed or stage.keeps_rows):
                parcel_of(report)["rows"] = _rows(stage)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._close_stage()


def _rows(stage: Stage) -> list[Row]:
    benchmark = stage.benchmark
    own = {name: value for name, value in (benchmark.params or {}).items() if name != CASE}
    rows = []
    for each in stage.measured:
        params = {**{axis: each.info[axis] for axis in _AXES}, **own}
        row = bridge.row(benchmark, each.key, each.samples, each.calls, params)
        row["extra_info"]["accelbench"] = each.info
        rows.append(row)
    return rows


def runner_of(config: pytest.Config) -> Runner:
    if not config.pluginmanager.has_plugin("accelbench-runner"):
        config.pluginmanager.register(Runner(config), "accelbench-runner")
        collect_results(config)
    runner: Runner = config.pluginmanager.get_plugin("accelbench-runner")  # type: ignore[assignment]
    return runner

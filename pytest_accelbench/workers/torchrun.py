"""Under torchrun, every rank is a whole pytest run. They go through the tests in step, and rank 0 reports."""

import dataclasses
import io
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TextIO

import pytest

from .._compat import pytest_benchmark
from .._compat.pytest import redirect, run_without_logging, stop_writing_files, tear_down_fixtures, uses_our
from .._util.units import format_time
from .leases import lease_of
from .messages import Finished, Lost, decode
from .reports import ReportRecorder, failed, merge, replay

if TYPE_CHECKING:
    from .ranks import Ranks

_HELD = pytest.StashKey[tuple[TextIO, io.StringIO]]()


def hold_output(config: pytest.Config) -> None:
    """Keep back a rank's output until collection shows whether the run is ours to merge."""
    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        held = io.StringIO()
        config.stash[_HELD] = redirect(reporter, held), held


def release_output(config: pytest.Config) -> None:
    if _HELD in config.stash:
        terminal, held = config.stash[_HELD]
        del config.stash[_HELD]
        redirect(config.pluginmanager.get_plugin("terminalreporter"), terminal)  # type: ignore[arg-type]
        terminal.write(held.getvalue())


def join(config: pytest.Config, ranks: "Ranks", on_ranks: Callable[[pytest.Item], bool], timeout: float) -> None:
    if ranks.rank:
        stop_writing_files(config)
        pytest_benchmark.write_nothing(config)
    if os.environ.get("LOCAL_RANK", "0") != "0":
        lease_of(config).inherit()
    config.pluginmanager.register(_InStep(config, ranks, on_ranks, timeout), "accelbench-torchrun")


class _InStep:
    def __init__(
        self, config: pytest.Config, ranks: "Ranks", on_ranks: Callable[[pytest.Item], bool], timeout: float
    ) -> None:
        self._ranks = ranks
        self._on_ranks = on_ranks
        self._patience = 2 * timeout  # A rank that waits in a collective takes one timeout to find out.
        self._recorder = ReportRecorder(config)
        self._stuck: list[int] = []
        config.pluginmanager.register(self._recorder)

    @staticmethod
    def _is_for_rank_0(item: pytest.Item) -> bool:
        return uses_our(item, "accelbench")  # An unsharded benchmark is timed once, with the others at rest.

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        if self._stuck:
            replay(
                item,
                failed(f"rank {self._stuck[0]} is stuck in an earlier test, and only torchrun can end it"),
            )
            return True
        together = self._on_ranks(item) or not self._is_for_rank_0(item)
        runners = range(self._ranks.size if together else 1)
        if self._ranks.rank in runners:
            finished = self._recorder.pack(run_without_logging(item, nextitem))
            finished = dataclasses.replace(finished, warnings=())  # They have been recorded here.
            if finished.failure and together:
                self._ranks.leave()  # Closing its connections frees the ranks that wait for this one.
            self._ranks.store.set(f"accelbench/{item.nodeid}/{self._ranks.rank}", finished.encode())  # type: ignore[arg-type]
        else:
            tear_down_fixtures(item.session)
        deadline = time.monotonic() + self._patience if self._ranks.rank in runners else float("inf")
        outcomes = [self._outcome_of(item, rank, deadline) for rank in runners]
        result = merge(outcomes, "rank 0")
        if together and (result.failure or not result.reusable):
            self._ranks.leave()
        replay(item, result)
        return True

    def _outcome_of(self, item: pytest.Item, rank: int, deadline: float) -> Finished | Lost:
        key = f"accelbench/{item.nodeid}/{rank}"
        pause = 0.001
        while not self._ranks.store.check([key]):
            if time.monotonic() > deadline:
                self._stuck.append(rank)
                return Lost(f"had not finished after {format_time(self._patience)} (twice --accel-timeout)")
            time.sleep(pause := min(2 * pause, 0.1))
        return decode(self._ranks.store.get(key)).expect(Finished)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # torchrun ends every rank when one fails, which would cut rank 0's report short.
        if 0 in self._stuck:
            print("accelbench: rank 0 is stuck in a test, so there is no report.", file=sys.stderr)
        elif self._ranks.rank:
            session.exitstatus = pytest.ExitCode.OK

"""The plugin in the parent: it hands the tests that cannot run here to a child, and reports them."""

from collections.abc import Callable, Generator
from contextlib import ExitStack
from functools import partial

import pytest

from .._compat.pytest import serial_id, tear_down_fixtures
from .assignments import Assignment
from .group import Launch, WorkerGroup
from .leases import lease_of
from .messages import Collected, Ended, RunTest
from .reports import RemoteResult, failed, merge, replay
from .role import Role, role_of


class Controller:
    def __init__(
        self, config: pytest.Config, launch: Launch, assignment_of: Callable[[pytest.Item], Assignment]
    ) -> None:
        self._launch = launch
        self._assignment_of = assignment_of
        self._lease = lease_of(config)
        self._in_xdist_worker = role_of(config) is Role.XDIST_WORKER
        self._workers: WorkerGroup | None = None
        self._collected = Collected(frozenset(), {})
        #: Tests that have run already, as the gate's have, and only need reporting.
        self.results: dict[pytest.Item, RemoteResult] = {}
        config.add_cleanup(self._kill)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if self._runs_here(item):
            self._dismiss()
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        try:
            result = self.results.get(item) or self._run_in_child(item, nextitem)
        except BaseException:
            if self._workers:
                self._workers.interrupt()
            self._dismiss()
            raise
        replay(item, result)
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, None, None]:
        yield
        if nextitem and not self._runs_here(nextitem):  # It will not use, or tear down, what is set up here.
            tear_down_fixtures(item.session)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._dismiss()

    def _runs_here(self, item: pytest.Item) -> bool:
        return item not in self.results and self._assignment_of(item).here

    def _dismiss(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.close()

    def _kill(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.kill()

    def _run_in_child(self, item: pytest.Item, nextitem: pytest.Item | None) -> RemoteResult:
        assignment = self._assignment_of(item)
        following = self._assignment_of(nextitem) if nextitem else None
        stays = following is not None and not following.here and following.kind == assignment.kind
        with ExitStack() as hold:
            # xdist workers each have a child, and only one of those can hold a TPU.
            if assignment.exclusive and self._in_xdist_worker and assignment.kind.spmd_on:
                hold.enter_context(self._lease.alone(assignment.timed))
                stays = False
            next_nodeid = serial_id(nextitem.nodeid, nextitem.name) if nextitem and stays else None
            result = self._run(serial_id(item.nodeid, item.name), next_nodeid, assignment)
            if not result.reusable:
                self._kill()
            elif not stays:
                self._dismiss()
        return result

    def _run(self, nodeid: str, next_nodeid: str | None, assignment: Assignment) -> RemoteResult:
        if self._workers is None:
            self._workers = WorkerGroup(self._launch, assignment.kind)
            message = self._workers.receive()
            if isinstance(message, Ended):
                return merge(message.ranks, "The process for this test never got to it: it")
            self._collected = message.expect(Collected)
        if nodeid not in self._collected.tests:
            why = "The child process has no test of this id. Ids must not vary between runs."
            return failed("\n".join([why, *self._collected.errors_for(nodeid)]), reusable=True)
        self._workers.send(RunTest(nodeid, next_nodeid))
        ended = self._workers.receive(alone=partial(self._lease.alone, assignment.timed)).expect(Ended)
        return merge(ended.ranks, "The process that ran this test")

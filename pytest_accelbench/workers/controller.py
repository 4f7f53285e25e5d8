"""The plugin in the parent: it hands the tests that cannot run here to a child, and reports them."""

from collections.abc import Callable, Generator
from contextlib import ExitStack

import pytest

from .._compat.pytest import tear_down_fixtures
from .assignments import Assignment
from .group import WorkerGroup, Launch
from .leases import lease_of
from .reports import RemoteResult, failed, merge, replay

_LABEL = "The process that ran this test"


class Controller:
    def __init__(self, config: pytest.Config, launch: Launch, assignment_of: Callable[[pytest.Item], Assignment]) -> None:
        self._launch = launch
        self._assignment_of = assignment_of
        self._lease = lease_of(config)
        self._in_worker = hasattr(config, "workerinput")
        self._workers: WorkerGroup | None = None
        self._collected: set[str] = set()
        self._errors: dict[str, str] = {}
        self._lifetime = ExitStack()
        config.add_cleanup(self._lifetime.close)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        assignment = self._assignment_of(item)
        if assignment.here:
            self._dismiss()
            return None
        following = self._assignment_of(nextitem) if nextitem else None
        stays = following is not None and not following.here and following.worker_kind == assignment.worker_kind
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        try:
            # xdist workers each have a child, and only one of those can hold a TPU.
            with ExitStack() as hold:
                if assignment.exclusive and self._in_worker and assignment.worker_kind.name != "tests":
                    hold.enter_context(self._lease.alone(assignment.timed))
                    stays = False
                result = self._run(item, nextitem if stays else None, assignment)
                if not result.reusable:
                    self._lifetime.close()
                if not (stays and result.reusable):
                    self._dismiss()
        except BaseException:
            self._lifetime.close()
            raise
        replay(item, result)
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, None, None]:
        yield
        if nextitem and not self._assignment_of(nextitem).here:  # It will not use, or tear down, what is set up here.
            tear_down_fixtures(item.session)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._dismiss()

    def _dismiss(self) -> None:
        if self._workers:
            self._workers.close()
        self._lifetime.close()
        self._workers = None

    def _run(self, item: pytest.Item, nextitem: pytest.Item | None, assignment: Assignment) -> RemoteResult:
        if self._workers is None:
            self._workers = WorkerGroup(self._launch, assignment.worker_kind)
            self._lifetime.callback(self._workers.kill)
            kind, data = self._workers.receive()
            if kind != "ready":
                return merge(item, data, "The process for this test never got to it: it")
            self._collected, self._errors = set(data["tests"]), data["errors"]
        if item.nodeid not in self._collected:
            why = "".join(f"\n{text}" for where, text in self._errors.items() if item.nodeid.startswith(where))
            result = failed(item, f"The child process has no test of this id. Ids must not vary between runs.{why}")
            result.reusable = True
            return result
        self._workers.send("run", item.nodeid, nextitem and nextitem.nodeid)
        with ExitStack() as timed:
            while (message := self._workers.receive()).kind != "done":
                if message.kind == "alone":
                    timed.enter_context(self._lease.alone(assignment.timed))
                else:
                    timed.close()
                self._workers.send("go")
        return merge(item, message.data, _LABEL)

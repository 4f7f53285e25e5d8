"""The plugin in the parent: it hands the tests that cannot run here to a child, and reports them."""

from collections.abc import Callable, Generator
from contextlib import ExitStack

import pytest

from .._compat.pytest import tear_down_fixtures
from .assignments import Seat
from .group import Crew, Launch
from .leases import lease_of
from .reports import Finished, failed, merge, replay

_LABEL = "The process that ran this test"


class Delegator:
    def __init__(self, config: pytest.Config, launch: Launch, seat_of: Callable[[pytest.Item], Seat]) -> None:
        self._launch = launch
        self._seat_of = seat_of
        self._lease = lease_of(config)
        self._in_worker = hasattr(config, "workerinput")
        self._crew: Crew | None = None
        self._collected: set[str] = set()
        self._errors: dict[str, str] = {}
        self._lifetime = ExitStack()
        config.add_cleanup(self._lifetime.close)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        seat = self._seat_of(item)
        if seat.here:
            self._dismiss()
            return None
        following = self._seat_of(nextitem) if nextitem else None
        stays = following is not None and not following.here and following.world == seat.world
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        try:
            # xdist workers each have a child, and only one of those can hold a TPU.
            with ExitStack() as hold:
                if seat.exclusive and self._in_worker and seat.world.name != "tests":
                    hold.enter_context(self._lease.alone(seat.timed))
                    stays = False
                result = self._run(item, nextitem if stays else None, seat)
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
        if nextitem and not self._seat_of(nextitem).here:  # It will not use, or tear down, what is set up here.
            tear_down_fixtures(item.session)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._dismiss()

    def _dismiss(self) -> None:
        if self._crew:
            self._crew.close()
        self._lifetime.close()
        self._crew = None

    def _run(self, item: pytest.Item, nextitem: pytest.Item | None, seat: Seat) -> Finished:
        if self._crew is None:
            self._crew = Crew(self._launch, seat.world)
            self._lifetime.callback(self._crew.kill)
            kind, data = self._crew.receive()
            if kind != "ready":
                return merge(item, data, "The process for this test never got to it: it")
            self._collected, self._errors = set(data["tests"]), data["errors"]
        if item.nodeid not in self._collected:
            why = "".join(f"\n{text}" for where, text in self._errors.items() if item.nodeid.startswith(where))
            result = failed(item, f"The child process has no test of this id. Ids must not vary between runs.{why}")
            result.reusable = True
            return result
        self._crew.send("run", item.nodeid, nextitem and nextitem.nodeid)
        with ExitStack() as timed:
            while (message := self._crew.receive()).kind != "done":
                if message.kind == "alone":
                    timed.enter_context(self._lease.alone(seat.timed))
                else:
                    timed.close()
                self._crew.send("go")
        return merge(item, message.data, _LABEL)

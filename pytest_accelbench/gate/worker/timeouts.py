"""Pause pytest-timeout while the gate controls a test, since that time is not the test's own."""

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import pytest


class Timeouts:
    """A plugin that follows pytest-timeout's timer, so that it can cancel it and set it again with the time left."""

    def __init__(self) -> None:
        self._running: tuple[pytest.Item, Any, float] | None = None

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> Generator[None, object, object]:
        self._running = item, settings, time.monotonic() + settings.timeout
        return (yield)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> Generator[None, object, object]:
        self._running = None
        return (yield)

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._running is None:
            yield
            return
        item, settings, deadline = self._running
        left = max(deadline - time.monotonic(), 1e-3)
        item.config.hook.pytest_timeout_cancel_timer(item=item)
        try:
            yield
        finally:
            item.config.hook.pytest_timeout_set_timer(item=item, settings=settings._replace(timeout=left))

"""Make deferred work part of the call: exhaust the generators that it returns, and await coroutines and futures."""

import asyncio
import concurrent.futures
import inspect
import itertools
from collections.abc import AsyncIterator, Awaitable, Generator
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from .._util.containers import leaves, map_leaves
from ..errors import AccelError

__tracebackhide__ = True

_LAZY_ITERATORS = (Generator, map, filter, zip, enumerate, itertools.chain, itertools.starmap, itertools.islice)
_WAITABLE = (torch.Future, torch.distributed.Work) if torch.distributed.is_available() else (torch.Future,)
_MAX_ITEMS = 1_000_000


def has_deferred_results(output: object) -> bool:
    kinds = (*_LAZY_ITERATORS, *_WAITABLE, AsyncIterator, concurrent.futures.Future)
    return any(isinstance(leaf, kinds) or inspect.isawaitable(leaf) for _, leaf in leaves(output))


class ResultResolver:
    """Resolves a call's deferred results. It keeps one event loop for all calls, so that none is made while timing."""

    def __call__(self, output: Any) -> Any:
        """Return `output` with a list for each generator, and its result for each coroutine or future."""
        return map_leaves(self._resolved, output)

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, _LAZY_ITERATORS):
            items = list(itertools.islice(value, _MAX_ITEMS))
            _refuse_endless(items)
            return items
        if isinstance(value, AsyncIterator):
            return self._awaited(_collected(value))
        if inspect.isawaitable(value):
            return self(self._awaited(value))
        if isinstance(value, concurrent.futures.Future):
            return self(value.result())
        return value.wait() if isinstance(value, _WAITABLE) else value

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def _awaited(self, awaitable: Awaitable[Any]) -> Any:
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            if inspect.iscoroutine(awaitable):
                awaitable.close()
            raise AccelError("The call cannot be awaited inside a running event loop. Use a plain `def` test.")
        return self._loop.run_until_complete(awaitable)

    def close(self) -> None:
        if loop := vars(self).pop("_loop", None):
            loop.close()


async def _collected(iterator: AsyncIterator[Any]) -> list[Any]:
    items = []
    async for item in iterator:
        items.append(item)
        _refuse_endless(items)
    return items


def _refuse_endless(items: list[Any]) -> None:
    if len(items) >= _MAX_ITEMS:
        raise AccelError(
            f"The call returns a generator that has not ended after {_MAX_ITEMS:,} items. "
            "Take as many as you mean to time, with itertools.islice."
        )

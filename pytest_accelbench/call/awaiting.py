"""A call is not done until what it returns is: generators are run to their end, and coroutines and futures awaited."""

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

_LAZY = (Generator, map, filter, zip, enumerate, itertools.chain, itertools.starmap, itertools.islice)
_WAITABLE = (torch.Future, torch.distributed.Work) if torch.distributed.is_available() else (torch.Future,)
_MOST_ITEMS = 1_000_000


def is_unfinished(output: object) -> bool:
    kinds = (*_LAZY, *_WAITABLE, AsyncIterator, concurrent.futures.Future)
    return any(isinstance(leaf, kinds) or inspect.isawaitable(leaf) for _, leaf in leaves(output))


class Finisher:
    def __call__(self, output: Any) -> Any:
        """Return `output` with a list for each generator, and its result for each coroutine or future."""
        return map_leaves(self._finished, output)

    def _finished(self, value: Any) -> Any:
        if isinstance(value, _LAZY):
            items = list(itertools.islice(value, _MOST_ITEMS))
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
    if len(items) >= _MOST_ITEMS:
        raise AccelError(
            f"The call returns a generator that has not ended after {_MOST_ITEMS:,} items. "
            "Take as many as you mean to time, with itertools.islice."
        )

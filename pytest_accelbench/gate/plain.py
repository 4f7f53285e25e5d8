"""A plain `benchmark` call as something that the gate can time. It imports torch only if the test has."""

import cProfile
import pstats
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path
from typing import Any

from .._compat.versions import torch_problem
from .._util.containers import signature
from ..measure.sampling import Facts

__tracebackhide__ = True


class PlainCall:
    key = ""

    def __init__(
        self,
        clock: Callable[[], float],
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        setup: Callable[[], Any] | None = None,
        teardown: Callable[..., Any] | None = None,
    ) -> None:
        self._clock = clock
        self._target = target
        self._args, self._kwargs = args, kwargs
        self._setup, self._teardown = setup, teardown
        self._inputs = ""
        self.stack = ExitStack()

    def call(self, around: Callable[[Callable[[], Any]], Any] = lambda call: call()) -> Any:
        """Make one call between its setup and teardown."""
        args, kwargs = self._args, self._kwargs
        if self._setup and (made := self._setup()):
            if args or kwargs:
                raise TypeError("Can't use `args` or `kwargs` if `setup` returns the arguments.")
            args, kwargs = made
        self._inputs = self._inputs or signature((args, kwargs))
        result = around(partial(self._target, *args, **kwargs))
        if self._teardown:
            self._teardown(*args, **kwargs)
        return result

    def time(self, calls: int) -> float:
        def timed(call: Callable[[], Any], calls: int = 1) -> float:
            start = self._clock()
            for _ in repeat(None, calls):
                call()
            return (self._clock() - start) / calls

        if self._setup or self._teardown:
            return float(sum(self.call(timed) for _ in range(calls))) / calls
        return timed(partial(self._target, *self._args, **self._kwargs), calls)

    @cached_property
    def _move_tensors(self) -> Callable[[], None]:
        if "torch" not in sys.modules or torch_problem():
            return lambda: None
        from ..measure.reallocation import held_by, reallocator

        return self.stack.enter_context(reallocator(held_by(self._target, (self._args, self._kwargs))))

    def reallocate(self) -> None:
        # Other objects stay: a copy could change what the call does, and fresh processes move them anyway.
        self._move_tensors()
        if numpy := sys.modules.get("numpy"):
            copies: dict[int, Any] = {}

            def moved(leaf: Any) -> Any:
                whole = type(leaf) is numpy.ndarray and leaf.base is None and leaf.flags.writeable
                return copies.setdefault(id(leaf), leaf.copy(order="K")) if whole else leaf

            self._args = [moved(each) for each in self._args]
            self._kwargs = {name: moved(each) for name, each in self._kwargs.items()}

    def operators(self) -> dict[str, float]:
        """Return the time in each Python and built-in function, which for torch means its operators."""
        calls, profile = 5, cProfile.Profile()
        for _ in range(calls):
            self.call(profile.runcall)
        entries = pstats.Stats(profile).stats.items()  # type: ignore[attr-defined]
        times: dict[str, float] = {}
        for (file, _, name), (_, _, own, *_) in entries:
            label = name if file == "~" else f"{name} ({Path(file).name})"
            times[label] = times.get(label, 0.0) + own / calls
        return times

    def facts(self) -> Facts:
        return Facts(self._inputs, {"fixture": "benchmark"})

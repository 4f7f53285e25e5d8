"""The device under test. A check makes as many cases on it as it needs, and none of them leaves a row."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pytest
import torch

from .._compat import pytest_benchmark
from ..collection.cases import CASE
from ..collection.markers import Marks
from ..execution.bench import AccelBench
from ..execution.context import CaseContext
from ..measure.timing.sampling import Coordination, SamplingConfig, Timeable, Timing, undisturbed
from ..options import Options
from .table import DEVICE, FIGURE

__tracebackhide__ = True


class Subject:
    def __init__(self, benchmark: Any, request: pytest.FixtureRequest) -> None:
        outer: CaseContext = request.getfixturevalue(CASE)
        assert outer.backend
        self.backend = outer.backend
        self.device = outer.backend.device
        #: Keeps other pytest runs off the device.
        self.alone = outer.coordination.alone
        self._outer = outer
        self._node = request.node
        self._unused_benchmark = copy.copy(benchmark)
        pytest_benchmark.claim(benchmark)
        self._node.user_properties.append((DEVICE, self._describe()))

    def _describe(self) -> str:
        backend, module = self.backend, getattr(torch, self.backend.device_type, None)
        versions = backend.versions()
        if version := getattr(module, "__version__", None):  # A vendor's package may be its device module too.
            versions = {**versions, getattr(module, "__name__", backend.name): version}
        label = f"{backend.id} (emulated)" if backend.emulated else backend.id
        return f"{label}: {backend.device_name()}; {', '.join(f'{name} {each}' for name, each in versions.items())}"

    def report(self, figure: str) -> None:
        """Give the table what a check that passes has found."""
        self._node.user_properties.append((FIGURE, figure))

    @contextmanager
    def case(
        self,
        mode: str = "fwd",
        precision: str = "fp32",
        timer: str | None = None,
        *,
        deterministic: bool = False,
        verify: bool = False,
        when_ready: Callable[[Sequence[Timeable]], object] = len,
    ) -> Iterator[AccelBench]:
        """Yield the `accelbench` of an eager case that the run's flags do not reach. It takes a single sample."""

        def sampler(ready: Sequence[Timeable], sampling: SamplingConfig, coordination: Coordination) -> list[Timing]:
            with coordination.alone(), undisturbed(sampling):
                when_ready(ready)
                return [Timing([each.time(1)], 1) for each in ready]

        marks = Marks(timer=timer, deterministic=deterministic)
        spec = replace(self._outer.spec, mode=mode, precision=precision, compile="eager", marks=marks, threads=None)
        coordination = replace(self._outer.coordination, sampler=sampler)
        context = CaseContext(spec, Options(verify=verify), lambda *_: coordination)  # The device is open already.
        try:
            context.enter()
            yield AccelBench(context, copy.copy(self._unused_benchmark), self._node)
        finally:
            context.close()

    def timing(
        self,
        check: Callable[..., str],
        functions: Sequence[Callable[..., Any]],
        args: Sequence[Any] = (),
        *,
        mode: str = "fwd",
        precision: str = "fp32",
        timer: str | None = None,
        setup: Callable[[], Any] | None = None,
    ) -> str:
        """Get the functions ready as a case does, and return what `check` finds when it is given each one's timer."""
        found: list[str] = []

        def when_ready(ready: Sequence[Timeable]) -> None:
            if len(ready) == len(functions):
                found.append(check(*(each.time for each in ready)))

        with self.case(mode, precision, timer, when_ready=when_ready) as accelbench:
            accelbench = accelbench.using(setup=setup, check=False)
            if len(functions) == 1:
                accelbench(functions[0], *args)
            else:
                accelbench.compare({str(number): each for number, each in enumerate(functions)}, *args)
        if not found:
            pytest.skip("one of the calls was skipped")
        return found[0]

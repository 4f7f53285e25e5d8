"""One side of the gate: a child that stops inside each benchmark and times the slices that it is asked for."""

import os
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import pytest

from .._compat import pytest_benchmark
from .._compat.pytest import uses_our
from ..measure.sampling import SamplingConfig, Timeable, Timing, Coordination, calibrate, sample, timing, undisturbed
from ..results import Row
from ..workers.remote import Remote
from . import imports
from .plain import PlainCall

__tracebackhide__ = True


def is_benchmark(item: pytest.Item) -> bool:
    return "benchmark" in getattr(item, "fixturenames", ()) and item.get_closest_marker("skip") is None


class Side(Remote):
    def __init__(self, channel: Any, job: dict[str, Any]) -> None:
        super().__init__(channel, job)
        self._own, self._other = Path(job["own"]), Path(job["other"])
        self._prefixes: list[str] = []
        self._rows: list[Callable[[], Row]] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self) -> Generator[None, object, object]:
        # pytest has put its own finder first, and that one finds the modules of plugins' packages.
        sys.meta_path.sort(key=lambda finder: not isinstance(finder, imports.Redirect))
        return (yield)

    def pytest_collection(self, session: pytest.Session) -> None:
        """Let the base lack files and tests that the command line names."""
        config = session.config
        if not self.job["is_base"] or config.option.pyargs:
            return
        files: dict[str, None] = {}
        for arg in config.args:
            file, separator, test = arg.partition("::")
            if os.path.exists(file):
                files[file] = None
                self._prefixes.append(os.path.abspath(file) + separator + test)
        config.args[:] = files

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if any("::" in prefix for prefix in self._prefixes):
            wanted = tuple(prefix + end for prefix in self._prefixes for end in ("/", "::", "[", "\n"))
            items[:] = [item for item in items if f"{item.path}::{item.nodeid.partition('::')[2]}\n".startswith(wanted)]

    def inventory(self, session: pytest.Session) -> dict[str, Any]:
        benchmarks = [item.nodeid for item in session.items if is_benchmark(item)]
        return {**super().inventory(session), "benchmarks": benchmarks, **self._strays(session.config)}

    def aftermath(self, config: pytest.Config) -> dict[str, Any]:
        rows, self._rows = [row() for row in self._rows], []
        return {**super().aftermath(config), "rows": rows, **self._strays(config)}

    def _strays(self, config: pytest.Config) -> dict[str, Any]:
        if self._own == self._other:
            return {"foreign": {}, "installed": {}}
        foreign, installed = imports.strays(self._own, self._other, config.rootpath)
        return {"foreign": foreign, "installed": installed}

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, Any, Any]:
        value = yield
        if fixturedef.argname == "benchmark" and not uses_our(request.node, "accelbench"):
            self._divert(value)
        return value

    def _divert(self, benchmark: Any) -> None:
        sampling = pytest_benchmark.sampling_config(benchmark)

        def pedantic(
            target: Callable[..., Any],
            args: Any = (),
            kwargs: Any = None,
            setup: Any = None,
            teardown: Any = None,
            **_: Any,
        ) -> Any:
            call = PlainCall(sampling.clock, target, args, kwargs or {}, setup, teardown)
            with call.stack:
                result = call.call()
                (taken,) = self.directed([call], sampling, Coordination(self.alone))
            self._rows.append(lambda: pytest_benchmark.row(benchmark, "", taken.samples, taken.calls))
            return result

        pytest_benchmark.divert(benchmark, lambda target, /, *args, **kwargs: pedantic(target, args, kwargs), pedantic)

    def directed(self, targets: Sequence[Timeable], sampling: SamplingConfig, coordination: Coordination) -> list[Timing]:
        by_key = {call.key: call for call in targets}
        taken: dict[str, Timing] = {}
        self.channel.send(("offer", {key: call.facts() for key, call in by_key.items()}))
        with undisturbed(sampling):
            while (message := self.channel.receive())[0] != "finish":
                command, key, *details = message
                call = by_key[key]
                answer: object = None
                if command == "calibrate":
                    answer = calibrate(call, sampling, coordination)
                elif command == "reallocate":
                    call.reallocate()
                    coordination.time(call, 1)  # It touches the new pages.
                elif command == "operators":
                    answer = call.operators()
                else:
                    calls, count, core = details
                    _move_to(core)
                    samples = timing([coordination.time(call, calls) for _ in range(count)], calls, sampling).samples
                    taken.setdefault(key, Timing([], calls)).samples.extend(samples)
                    answer = median(samples)
                self.channel.send(("answer", answer))
        # What was not compared still gets a row, and its test a measurement.
        rest = [call for key, call in by_key.items() if key not in taken]
        brief = sampling if message[1] else SamplingConfig(max_time=0.0, min_rounds=1, clock=sampling.clock)
        taken |= {each.key: got for each, got in zip(rest, sample(rest, brief, coordination) if rest else (), strict=True)}
        return [timing(taken[key].samples, taken[key].calls, sampling) for key in by_key]


def _move_to(core: int) -> None:
    """Continue on the core that the other side uses, without being bound to it.

    Cores differ in speed by tens of percent on a shared host, and a process tends to stay on the one it has.
    """
    allowed = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    if len(allowed) < 2:
        return
    ours = {allowed[(core + int(os.environ.get("LOCAL_RANK", 0))) % len(allowed)]}
    # OpenMP's threads go elsewhere first. One that shared the core would hold up every parallel region.
    for thread in sorted(map(int, os.listdir("/proc/self/task")), key=threading.get_native_id().__eq__):
        with suppress(OSError):
            before = os.sched_getaffinity(thread)
            os.sched_setaffinity(thread, ours if thread == threading.get_native_id() else (before - ours or before))
            os.sched_setaffinity(thread, before)


def main(channel: Any, job: dict[str, Any]) -> None:
    if job["is_base"] and job["own"] != job["other"]:
        imports.Redirect(head=Path(job["other"]), base=Path(job["own"])).install()
    Side(channel, job).run()

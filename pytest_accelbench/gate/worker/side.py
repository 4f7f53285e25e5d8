"""One side of the gate: a child that stops inside each benchmark and times the slices that it is asked for."""

import os
import random
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ..._compat import preloading, pytest_benchmark
from ..._compat.pytest import uses_our
from ..._util import patching
from ...measure.timing.sampling import CallInfo, Coordination, SamplingConfig, Timeable, Timing
from ...workers.messages import Connection, Finished, Job, RunTest
from ...workers.remote import Remote
from ..protocol import GatedTest, RunGated, SideCollected, SideFinished
from .loading import Loading, versions
from .plain import PlainCall, Recorded, info_of
from .redirect import Redirect, Roots
from .slices import serve
from .timeouts import Timeouts

__tracebackhide__ = True

#: The selected benchmarks. Registration puts them here, as it knows where each test runs.
BENCHMARKS = pytest.StashKey[Sequence[GatedTest]]()


class Side(Remote):
    def __init__(self, connection: Connection, job: Job, roots: Roots, reports_versions: bool) -> None:
        super().__init__(connection, job)
        self._roots = roots
        self._reports_versions = reports_versions
        self._prefixes: list[str] = []
        self._loading = Loading(roots, Path(f"{job.basetemp}-site"))
        self._timeouts = Timeouts()
        self._as_written = False
        self._known: Mapping[str, CallInfo] = {}
        self._untimeable: dict[str, str] = {}
        self._variables: Mapping[str, str] = {}
        #: A test has set a variable that would come too late for what the template had preloaded.
        self._sets_variables = False

    def run(self) -> None:
        self._loading.start()
        _seed()
        super().run()

    def pytest_configure(self, config: pytest.Config) -> None:
        config.pluginmanager.register(self._timeouts)

    def run_test(self, request: RunTest, session: pytest.Session) -> None:
        request = request.expect(RunGated)
        self._as_written, self._known, self._untimeable = request.as_written, request.known, {}
        _seed()
        super().run_test(request, session)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self) -> Generator[None, object, object]:
        # pytest has put its own finder first, and that one finds the modules of plugins' packages.
        sys.meta_path.sort(key=lambda finder: not isinstance(finder, Redirect))
        return (yield)

    def pytest_collection(self, session: pytest.Session) -> None:
        """Let another commit lack files and tests that the command line names."""
        config = session.config
        if not self._roots.is_copy or config.option.pyargs:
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
            items[:] = [item for item in items if any(_is_under(item, prefix) for prefix in self._prefixes)]

    def parents_id(self, nodeid: str) -> str:
        return nodeid.replace(self._roots.own, self._roots.project)  # A parameter may be a path in the tree.

    def collected(self, session: pytest.Session) -> SideCollected:
        config = session.config
        return SideCollected(
            **vars(super().collected(session)),
            benchmarks=[
                replace(test, nodeid=self.parents_id(test.nodeid)) for test in config.stash.get(BENCHMARKS, ())
            ],
            versions=versions() if self._reports_versions else {},
            loaded=self._loading.take(),
        )

    def finished(self, config: pytest.Config, packed: Finished) -> SideFinished:
        loaded = self._loading.take(look=not self._known)
        imported = frozenset() if self._sets_variables else preloading.slow_imports()
        common = vars(super().finished(config, packed))
        return SideFinished(**common, loaded=loaded, imported=imported, untimeable=self._untimeable)

    def preload(self, modules: Sequence[str]) -> None:
        preloading.preload(modules)
        self._variables = preloading.variables()

    def coordination(self, slowest: Callable[[float], float] | None) -> Coordination:
        return Coordination(self.alone, slowest, self._directed, self._known, self._untimeable.__setitem__)

    def _directed(
        self, targets: Sequence[Timeable], sampling: SamplingConfig, coordination: Coordination
    ) -> list[Timing]:
        self._sets_variables |= preloading.variables() != self._variables
        with self._timeouts.paused(), self._loading.out_of_the_way():
            return serve(self.connection, self._roots, targets, sampling, coordination)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, Any, Any]:
        value = yield
        if fixturedef.argname == "benchmark" and not uses_our(request.node, "accelbench"):
            self._divert(value)
        return value

    def _divert(self, benchmark: Any) -> None:
        sampling, coordination = pytest_benchmark.sampling_config(benchmark), Coordination(self.alone)

        def timed(
            plain: PlainCall, own_loop: Callable[[], Any], *call: Any, once: bool = False, warm_ups: int = 0
        ) -> Any:
            if benchmark.disabled:
                return own_loop()
            if self._as_written:
                with self.alone(), self._loading.out_of_the_way():
                    result = own_loop()
                self._directed([Recorded(benchmark.stats.stats.median, info_of(*call))], sampling, coordination)
                return result
            with plain.stack:
                for _ in range(warm_ups):
                    plain.call()
                result, target = plain.only_call() if once else (plain.call(), plain)
                (taken,) = self._directed([target], sampling, coordination)
            pytest_benchmark.set_stats(benchmark, taken.samples, taken.calls)
            return result

        def call(own_loop: Callable[..., Any], target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            plain = PlainCall(sampling.clock, target, args, kwargs)
            return timed(plain, lambda: own_loop(target, *args, **kwargs), target, args, kwargs)

        def pedantic(own_loop: Callable[..., Any], target: Callable[..., Any], **given: Any) -> Any:
            args, kwargs, setup = given["args"], given["kwargs"] or {}, given["setup"]
            with patching.attribute(benchmark, "disabled", True):  # Its loop then only checks the arguments.
                own_loop(int, **{**given, "args": (), "kwargs": {}, "setup": setup and int})
            once = (given["rounds"], given["iterations"], given["warmup_rounds"]) == (1, 1, 0)
            plain = PlainCall(sampling.clock, target, args, kwargs, setup, given.get("teardown"))
            return timed(
                plain,
                lambda: own_loop(target, **given),
                target,
                args,
                kwargs,
                once=once,
                warm_ups=given["warmup_rounds"] * given["iterations"],
            )

        pytest_benchmark.divert(benchmark, call, pedantic)


def _seed() -> None:
    """Give a plain test the same random inputs on both sides."""
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


def _is_under(item: pytest.Item, argument: str) -> bool:
    """Tell whether a command-line argument, with its path made absolute, selects a test."""
    file, _, wanted = argument.partition("::")
    name = item.nodeid.partition("::")[2]
    if not wanted:
        return item.path.is_relative_to(file)
    return item.path == Path(file) and (name == wanted or name.startswith((f"{wanted}::", f"{wanted}[")))

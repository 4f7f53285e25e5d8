"""One side of the gate: a child that stops inside each benchmark and times the slices that it is asked for."""

import os
import sys
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from .._compat import pytest_benchmark
from .._compat.pytest import uses_our
from ..measure.sampling import Coordination, SamplingConfig, Timeable, Timing
from ..results import Row
from ..workers.messages import Connection, Finished, Job
from ..workers.remote import Remote
from . import imports
from .messages import GatedTest, SideCollected, SideFinished
from .plain import PlainCall
from .slices import serve

__tracebackhide__ = True

#: The selected benchmarks. Registration puts them here, as it knows where each test runs.
BENCHMARKS = pytest.StashKey[Sequence[GatedTest]]()


class Side(Remote):
    def __init__(self, connection: Connection, job: Job, roots: imports.Roots) -> None:
        super().__init__(connection, job)
        self._roots = roots
        self._prefixes: list[str] = []
        self._rows: list[Callable[[], Row]] = []

    def run(self) -> None:
        if self._roots.is_copy:
            imports.Redirect(self._roots).install()
        super().run()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self) -> Generator[None, object, object]:
        # pytest has put its own finder first, and that one finds the modules of plugins' packages.
        sys.meta_path.sort(key=lambda finder: not isinstance(finder, imports.Redirect))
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

    def collected(self, session: pytest.Session) -> SideCollected:
        config = session.config
        strays = imports.strays(self._roots, config.rootpath)
        return SideCollected(
            **vars(super().collected(session)), benchmarks=config.stash.get(BENCHMARKS, ()), strays=strays
        )

    def finished(self, config: pytest.Config, packed: Finished) -> SideFinished:
        rows, self._rows = [row() for row in self._rows], []
        fields: dict[str, Any] = {**vars(super().finished(config, packed)), "rows": rows}
        return SideFinished(**fields, strays=imports.strays(self._roots, config.rootpath))

    def coordination(self, slowest: Callable[[float], float] | None) -> Coordination:
        return Coordination(self.alone, slowest, self._directed)

    def _directed(
        self, targets: Sequence[Timeable], sampling: SamplingConfig, coordination: Coordination
    ) -> list[Timing]:
        return serve(self.connection, targets, sampling, coordination)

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
            plain = PlainCall(sampling.clock, target, args, kwargs or {}, setup, teardown)
            with plain.stack:
                result = plain.call()
                (taken,) = self._directed([plain], sampling, Coordination(self.alone))
            self._rows.append(lambda: pytest_benchmark.row(benchmark, "", taken.samples, taken.calls))
            return result

        pytest_benchmark.divert(benchmark, lambda target, /, *args, **kwargs: pedantic(target, args, kwargs), pedantic)


def _is_under(item: pytest.Item, argument: str) -> bool:
    """Tell whether a command-line argument, with its path made absolute, selects a test."""
    file, _, wanted = argument.partition("::")
    name = item.nodeid.partition("::")[2]
    if not wanted:
        return item.path.is_relative_to(file)
    return item.path == Path(file) and (name == wanted or name.startswith((f"{wanted}::", f"{wanted}[")))

"""Have pytest read the user's arguments in the working tree, and say what they select."""

import io
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest

from ..._compat import pytest_benchmark
from ..._compat.pytest import stop_writing_files
from ..._util import patching
from ..._util.scratch import scratch_directory
from ...errors import BadValue
from ...gate.checkout.launching import Selection
from ...gate.worker.redirect import Roots
from ...options import options_of
from ...workers.group import Launch
from .narrowing import cause_of

_NOT_HERE = {
    "--accel-gate": "GOOD takes its place",
    **dict.fromkeys(("--accel-report", "--benchmark-json", "--benchmark-save"), "use -o, before --"),
}


@dataclass(frozen=True)
class Invocation:
    selection: Selection
    #: The file of each benchmark that the working tree has, by node id.
    benchmarks: Mapping[str, Path]
    #: The project's modules that collecting them imported, by their paths from the top.
    imported: frozenset[str]
    #: A sentence for each of the working tree's test files that does not load.
    problems: Sequence[str]


class _Collection:
    def __init__(self) -> None:
        self.session: pytest.Session | None = None
        self.is_interrupted = False
        self.problems: list[str] = []

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        stop_writing_files(session.config)
        pytest_benchmark.write_nothing(session.config)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.problems.append(f"{report.nodeid} does not load in the working tree: {cause_of(report)}")

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self.session = session
        return True

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.is_interrupted = excinfo.type is KeyboardInterrupt


def collect(args: Sequence[str], top: Path) -> Invocation:
    for arg in args:
        if instead := _NOT_HERE.get(flag := arg.partition("=")[0]):
            raise BadValue(f"{flag} does not apply to bisect: {instead}.")
    # A project's ini file may have benchmarks off, and the gate's flags are refused without the gate.
    args = ["--benchmark-enable", "--benchmark-only", "--accel-gate=HEAD", *args]
    environment, cwd = dict(os.environ), Path.cwd()
    session, problems = _session(args)
    config = session.config
    launch = Launch(args, cwd, environment, options_of(config))
    benchmarks = [item for item in session.items if "benchmark" in getattr(item, "fixturenames", ())]
    roots = Roots(str(top), str(top), str(top), str(Path(__file__).resolve().parents[2]))
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys))
    return Invocation(
        Selection(launch, top, config.rootpath, list(config.args)),
        {item.nodeid: item.path.resolve() for item in benchmarks if not item.get_closest_marker("skip")},
        frozenset(
            os.path.relpath(os.path.realpath(it), top) for it in files if isinstance(it, str) and roots.tree_of(it)
        ),
        problems,
    )


def _session(args: Sequence[str]) -> tuple[pytest.Session, list[str]]:
    """Collect, and leave nothing in the user's tree."""
    collection, output = _Collection(), io.StringIO()
    with (
        scratch_directory() as scratch,
        patching.attribute(sys, "dont_write_bytecode", True),
        # pytest-benchmark runs `git describe --dirty` as it loads, which rewrites the index.
        patching.environment({"GIT_INDEX_FILE": str(scratch / "index"), "COVERAGE_FILE": str(scratch / "coverage")}),
        pytest_benchmark.json_file_left_closed(),
        redirect_stdout(output),
        redirect_stderr(output),
    ):
        ours = ["--collect-only", "-qq", f"--override-ini=cache_dir={scratch}", f"--benchmark-storage={scratch}"]
        pytest.main([*ours, *args], plugins=[collection])
    if collection.is_interrupted:
        raise KeyboardInterrupt
    if collection.session is None:
        raise BadValue(f"pytest did not get to its tests in the working tree:\n{output.getvalue().strip()}")
    return collection.session, collection.problems

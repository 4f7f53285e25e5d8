"""Have pytest read the user's arguments in the working tree, and say what they select."""

import io
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest

from ..._util import patching
from ..._util.scratch import scratch_directory
from ...errors import BadValue
from ...gate.launching import Selection
from ...gate.redirect import Roots
from ...options import options_of
from ...workers.group import Launch

_NOT_HERE = {"--accel-gate": "GOOD takes its place", "--accel-report": "use -o, before --"}


@dataclass(frozen=True)
class Invocation:
    selection: Selection
    #: The file of each benchmark that the working tree has, by node id.
    benchmarks: Mapping[str, Path]
    #: The project's modules that collecting them imported, by their paths from the top.
    imported: frozenset[str]


class _Collection:
    def __init__(self) -> None:
        self.session: pytest.Session | None = None
        self.is_interrupted = False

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
    session = _session(args)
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
    )


def _session(args: Sequence[str]) -> pytest.Session:
    """Collect, and leave nothing in the user's tree."""
    collection, output = _Collection(), io.StringIO()
    with (
        scratch_directory() as scratch,
        patching.attribute(sys, "dont_write_bytecode", True),
        # pytest-benchmark runs `git describe --dirty` as it loads, which rewrites the index.
        patching.environment({"GIT_INDEX_FILE": str(scratch / "index")}),
        redirect_stdout(output),
        redirect_stderr(output),
    ):
        ours = ["--collect-only", "-qq", f"--override-ini=cache_dir={scratch}", f"--benchmark-storage={scratch}"]
        pytest.main([*ours, *args], plugins=[collection])
    if collection.is_interrupted:
        raise KeyboardInterrupt
    if collection.session is None:
        raise BadValue(f"pytest did not get to its tests in the working tree:\n{output.getvalue().strip()}")
    return collection.session

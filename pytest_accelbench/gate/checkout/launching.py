"""Turn a pytest command in the working tree into the same command in another tree."""

import dataclasses
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..._util.scratch import scratch_directory
from ...errors import CannotCompare
from ...workers.group import Launch
from ..protocol import BASE, HEAD, GatedTest
from ..worker.redirect import Roots
from ..worker.side import Side
from .caches import own_compile_cache, own_folders
from .trees import Tree

# glibc moves these thresholds as a process goes along, and with them whether a call's output is mapped afresh
# each time. The effect lasts as long as the process and can double a time, so both sides get fixed ones.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


@dataclass(frozen=True)
class Selection:
    """Which tests to compare: a pytest command, as it would be typed in the working tree."""

    launch: Launch
    #: The top of the working tree. The command's paths, and an editable install, point into it.
    project: Path
    rootdir: Path
    #: Those of the arguments that name files or tests.
    targets: Sequence[str] = ()
    #: What the command selects in the head tree, if the caller has collected that already.
    tests: Sequence[GatedTest] | None = None


@contextmanager
def launches(base: Tree, head: Tree, selection: Selection) -> Iterator[dict[str, Launch]]:
    """Yield how to start each side. Their caches last until this is left."""
    with scratch_directory() as scratch:
        at_base, at_head = _launch_in(base, head, selection), _launch_in(head, base, selection)
        if head.path != selection.project:
            at_head = _set_apart(at_head, head, scratch / HEAD)
        yield {BASE: _set_apart(at_base, base, scratch / BASE), HEAD: at_head}


def _set_apart(launch: Launch, tree: Tree, scratch: Path) -> Launch:
    """Leave the user's caches, profiles and coverage to the working tree."""
    return dataclasses.replace(
        launch,
        environment={**launch.environment, **own_folders(launch.environment, scratch, tree.top_level_names())},
        options=dataclasses.replace(launch.options, profile=None),
        coverage_file=None,
    )


def _launch_in(tree: Tree, other: Tree, selection: Selection) -> Launch:
    launch = selection.launch
    roots = Roots(str(tree.path), str(other.path), str(selection.project), str(Path(__file__).resolve().parents[2]))

    def moved(arg: str) -> str:
        option, equals, value = arg.partition("=") if arg.startswith("-") else ("", "", arg)
        file, separator, test = value.partition("::")
        if os.path.isabs(file) or (arg in selection.targets and (launch.cwd / file).exists()):
            file = roots.twin(launch.cwd / file)
        return option + equals + file + separator + test

    args, cwd = [f"--rootdir={selection.rootdir}", *launch.args], launch.cwd
    environment = {**_ALLOCATOR, **launch.environment, **own_compile_cache(launch.environment)}
    if roots.is_copy:
        args, cwd = [moved(arg) for arg in args], Path(roots.twin(cwd))
        for directory in (cwd, Path(roots.twin(selection.rootdir))):
            directory.mkdir(parents=True, exist_ok=True)
        if paths := environment.get("PYTHONPATH"):
            entries = (roots.twin(launch.cwd / each) for each in paths.split(os.pathsep))
            environment["PYTHONPATH"] = os.pathsep.join(entries)
    return dataclasses.replace(
        launch,
        args=args,
        cwd=cwd,
        environment=environment,
        python=_python(tree.python) if tree.python else launch.python,
        remote=partial(Side, roots=roots, reports_versions=tree.python != other.python),
    )


def _python(given: str) -> str:
    path = os.path.expanduser(given)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if not found:
        raise CannotCompare(f"--accel-gate-python: {given} is neither a Python nor an environment that has one.")
    return os.path.abspath(found)  # Not its real path, which would leave the environment.

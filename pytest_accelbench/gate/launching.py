"""Turn a pytest command in the working tree into the same command in another tree."""

import dataclasses
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..errors import CannotCompare
from ..workers.group import Launch
from .imports import Roots
from .messages import GatedTest
from .side import Side
from .trees import Tree

# glibc moves these thresholds as a process goes along, and with them whether a call's output is mapped afresh
# each time. That luck lasts as long as the process and can double a time, so both sides get fixed ones.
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


def launch_in(tree: Tree, other: Tree, selection: Selection) -> Launch:
    """Return how to start the side of the gate that runs `tree`."""
    launch = selection.launch
    roots = Roots(str(tree.path), str(other.path), str(selection.project))

    def moved(arg: str) -> str:
        option, equals, value = arg.partition("=") if arg.startswith("-") else ("", "", arg)
        file, separator, test = value.partition("::")
        if os.path.isabs(file) or (arg in selection.targets and (launch.cwd / file).exists()):
            file = roots.twin(launch.cwd / file)
        return option + equals + file + separator + test

    args, cwd = [f"--rootdir={selection.rootdir}", *launch.args], launch.cwd
    environment = {**_ALLOCATOR, **launch.environment}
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
        remote=partial(Side, roots=roots),
    )


def _python(given: str) -> str:
    path = os.path.expanduser(given)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if not found:
        raise CannotCompare(f"--accel-gate-python: {given} is neither a Python nor an environment that has one.")
    return os.path.abspath(found)  # Not its real path, which would leave the environment.

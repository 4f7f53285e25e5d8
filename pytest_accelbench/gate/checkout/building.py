"""Run the user's `--accel-gate-setup` command in a base tree."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from ..._util.reaper import reaped
from ...errors import CannotCompare
from ..worker.loading import python_path, write_sitecustomize
from .launching import roots_of
from .space import temporary_space
from .trees import Tree
from .variables import in_own_tree


def set_up(command: str, base: Tree, project: Path, rootdir: Path, show: Callable[[str], None]) -> None:
    """Run the command in the base's counterpart of `rootdir`, and show its output as it comes.

    It finds the base's programs and modules. Only search paths are changed, so that it can still link to data in the
    working tree through a variable.
    """
    roots, rootdir = roots_of(base, base, project), rootdir.resolve()
    directory = base.path / rootdir.relative_to(project) if rootdir.is_relative_to(project) else base.path
    directory.mkdir(parents=True, exist_ok=True)
    moved = in_own_tree(os.environ, roots, make_folders=False)
    environment = {**os.environ, **{name: value for name, value in moved.items() if name.endswith("PATH")}}
    with temporary_space() as scratch:
        write_sitecustomize(scratch, roots)
        environment["PYTHONPATH"] = python_path(scratch, environment.get("PYTHONPATH"))
        with (
            subprocess.Popen(
                command,
                shell=True,
                cwd=directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            ) as process,
            reaped(process.pid),
        ):
            for line in process.stdout or ():
                show(f"  {line.decode(errors='replace').rstrip()}")
            process.wait()
        if status := process.returncode:
            raise CannotCompare(f"--accel-gate-setup exited with status {status} in the base tree: {command}")

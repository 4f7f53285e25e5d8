"""The trees that the gate compares: the working tree, a commit's files in a temporary directory, or a directory."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..errors import CannotCompare

_WORKING_TREE = "the working tree"


@dataclass(frozen=True)
class Tree:
    path: Path
    #: What reports call it.
    label: str
    #: The Python, or environment, that runs it. The default is the one that runs the gate.
    python: str | None = None


class Against(NamedTuple):
    base: Tree
    head: Tree
    #: The globs in `Accel-Accept` trailers since the base.
    accepted: tuple[str, ...] = ()


class _GitFailed(Exception):
    pass


def _git(directory: Path, *args: str, index: Path | None = None) -> str:
    # In a git hook, these would point every command at the user's own index and tree.
    hooked = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")
    environment = {name: value for name, value in os.environ.items() if name not in hooked}
    environment |= {"GIT_INDEX_FILE": str(index)} if index else {}
    try:
        done = subprocess.run(["git", *args], cwd=directory, env=environment, capture_output=True, check=False)
    except OSError as error:
        raise _GitFailed(f"git cannot be run: {error.strerror}") from None
    if done.returncode:
        raise _GitFailed(os.fsdecode(done.stderr).strip())
    return os.fsdecode(done.stdout).rstrip("\n")


@contextmanager
def against(ref: str, rootdir: Path, cwd: Path) -> Iterator[Against]:
    """Yield the trees that `--accel-gate=REF` compares."""
    rootdir, directory = rootdir.resolve(), (cwd / os.path.expanduser(ref)).resolve()
    top, commit, problem = rootdir, None, None
    try:
        top = Path(_git(rootdir, "rev-parse", "--show-toplevel")).resolve()
    except _GitFailed as error:
        problem = f"{ref!r} is not a directory, and {rootdir} has no git history to find it in ({error})."
    else:
        with suppress(_GitFailed):
            commit = _git(top, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    if commit is None and directory.is_dir():
        # It may be a copy of the whole repository, or of the rootdir alone.
        whole = directory != rootdir and (directory / rootdir.relative_to(top)).is_dir()
        yield Against(Tree(directory, str(directory)), Tree(top if whole else rootdir, _WORKING_TREE))
        return
    if commit is None:
        raise CannotCompare(f"{problem} Pass a directory that holds the base." if problem else _unknown(top, ref))
    base = _merge_base(top, commit, ref)
    trailers = _git(top, "log", "--format=%(trailers:key=Accel-Accept,valueonly,unfold)", f"{base}..HEAD")
    accepted = tuple(line.strip() for line in trailers.splitlines() if line.strip())
    with checked_out(top, base) as tree:
        yield Against(Tree(tree.path, f"{tree.label}, the merge base with {ref}"), Tree(top, _WORKING_TREE), accepted)


@contextmanager
def checked_out(top: Path, commit: str) -> Iterator[Tree]:
    """Yield a commit's files, in a temporary directory. The repository at `top` is only read."""
    scratch = Path(tempfile.mkdtemp(prefix="accelbench-tree-")).resolve()
    try:
        tree = scratch / "tree" / top.name
        try:
            commit = _git(top, "rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}")
            _export(top, commit, tree, scratch / "index")
        except _GitFailed as error:
            raise CannotCompare(f"The files of {commit[:10]} could not be read: {error}") from None
        yield Tree(tree, commit[:10])
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _is_shallow(top: Path) -> bool:
    return _git(top, "rev-parse", "--is-shallow-repository") == "true"


def _fetch_command(top: Path, ref: str) -> str:
    remote, _, branch = ref.partition("/")
    wanted = f" {remote} +{branch}:refs/remotes/{ref}" if branch and remote in _git(top, "remote").split() else ""
    return f"git fetch --unshallow{wanted}" if _is_shallow(top) else f"git fetch{wanted}"


def _unknown(top: Path, ref: str) -> str:
    shallow = " This clone is shallow." if _is_shallow(top) else ""
    return f"{ref!r} is neither a git ref nor a directory.{shallow} Check the name, or run: {_fetch_command(top, ref)}"


def _merge_base(top: Path, commit: str, ref: str) -> str:
    try:
        return _git(top, "merge-base", "HEAD", commit)
    except _GitFailed:
        if _is_shallow(top):
            raise CannotCompare(
                f"This clone is too shallow to hold the merge base. Run: {_fetch_command(top, ref)}"
            ) from None
        raise CannotCompare(f"HEAD and {ref} have no commit in common. Pass another ref, or a directory.") from None


def _export(repository: Path, commit: str, target: Path, index: Path) -> None:
    """Write out a commit through an index of our own. `git archive` would drop what is marked export-ignore."""
    target.mkdir(parents=True, exist_ok=True)
    whole = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false", "-c", "core.fsmonitor=false")
    _git(repository, *whole, "read-tree", "--no-recurse-submodules", commit, index=index)
    _git(repository, *whole, "checkout-index", "--all", "--force", f"--prefix={target}/", index=index)
    for entry in _git(repository, "ls-tree", "-r", "-z", commit).split("\0"):
        details, _, path = entry.partition("\t")
        if details.startswith("160000") and (repository / path / ".git").exists():
            _export(repository / path, details.split()[2], target / path, index)


def set_up(command: str, directory: Path, show: Callable[[str], None]) -> None:
    """Run the user's build command in the base tree, showing its output as it comes."""
    directory.mkdir(parents=True, exist_ok=True)
    with subprocess.Popen(
        command,
        shell=True,
        cwd=directory,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        try:
            for line in process.stdout or ():
                show(f"  {line.decode(errors='replace').rstrip()}")
            process.wait()
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise CannotCompare(f"--accel-gate-setup exited with status {process.returncode} in the base tree: {command}")

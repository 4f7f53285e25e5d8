"""The base side's tree: a commit's files in a temporary directory, or a directory of the user's."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest


def refusal(problem: str) -> pytest.UsageError:
    return pytest.UsageError(f"--accel-gate could not compare, and this is not a regression. {problem}")


@dataclass(frozen=True)
class Trees:
    head: Path
    base: Path
    label: str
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
def trees(ref: str, rootdir: Path, cwd: Path) -> Iterator[Trees]:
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
        yield Trees(top if whole else rootdir, directory, str(directory))
        return
    if commit is None:
        raise refusal(f"{problem} Pass a directory that holds the base." if problem else _unknown(top, ref))
    base = _merge_base(top, commit, ref)
    trailers = _git(top, "log", "--format=%(trailers:key=Accel-Accept,valueonly,unfold)", f"{base}..HEAD")
    scratch = Path(tempfile.mkdtemp(prefix="accelbench-base-")).resolve()
    try:
        tree = scratch / "tree" / top.name
        try:
            _export(top, base, tree, scratch / "index")
        except _GitFailed as error:
            raise refusal(f"The files of {base[:10]} could not be read: {error}") from None
        accepted = tuple(line.strip() for line in trailers.splitlines() if line.strip())
        yield Trees(top, tree, f"{base[:10]}, the merge base with {ref}", accepted)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _is_shallow(top: Path) -> bool:
    return _git(top, "rev-parse", "--is-shallow-repository") == "true"


def _fetch_command(top: Path, ref: str) -> str:
    remote, _, branch = ref.partition("/")
    wanted = f" {remote} +{branch}:refs/remotes/{ref}" if branch and remote in _git(top, "remote").split() else ""
    return f"git fetch{' --unshallow' * _is_shallow(top)}{wanted}"


def _unknown(top: Path, ref: str) -> str:
    shallow = " This clone is shallow." if _is_shallow(top) else ""
    return f"{ref!r} is neither a git ref nor a directory.{shallow} Check the name, or run: {_fetch_command(top, ref)}"


def _merge_base(top: Path, commit: str, ref: str) -> str:
    try:
        return _git(top, "merge-base", "HEAD", commit)
    except _GitFailed:
        if _is_shallow(top):
            raise refusal(
                f"This clone is too shallow to hold the merge base. Run: {_fetch_command(top, ref)}"
            ) from None
        raise refusal(f"HEAD and {ref} have no commit in common. Pass another ref, or a directory.") from None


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
        raise refusal(f"--accel-gate-setup exited with status {process.returncode} in the base tree: {command}")

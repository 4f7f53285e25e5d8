"""Put the commits of saved runs in order."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._util.units import counted, first_few
from ...gate.checkout.trees import GitFailed, git, subjects
from ..formats import short
from .reading import SavedRun
from .rerun import is_hash

_TRUNKS = ("origin/HEAD", "origin/main", "origin/master", "main", "master", "HEAD")


@dataclass(frozen=True)
class Commit:
    #: `None` for a run that was saved outside a repository. It takes a place of its own.
    id: str | None
    #: The start of its hash or, without one, the run's file.
    name: str
    subject: str
    time: float
    #: Its first parent, if the repository has it.
    parent: str | None


@dataclass(frozen=True)
class Timeline:
    #: Oldest first.
    commits: Sequence[Commit]
    #: For each run, its commit's index, or -1 if that is on another branch.
    places: Sequence[int]
    notes: Sequence[str]


def timeline(runs: Sequence[SavedRun], repository: Path) -> Timeline:
    """Order by ancestry where the repository has the commits, and else by their dates."""
    first: dict[object, SavedRun] = {}
    for run in sorted(runs, key=lambda run: run.measured):
        first.setdefault(run.commit or run, run)
    hashes = {run.commit for run in runs if run.commit and is_hash(run.commit)}
    try:
        known = {commit: text for commit, text in subjects(repository, hashes).items() if commit in hashes}
        parents = _first_parents(repository, known)
        line = _main_line(parents, known, _latest_on_trunk(repository, known))
    except GitFailed:
        known, parents, line = {}, {}, []

    keys = {key: (run.committed, run.authored, run.measured) for key, run in first.items() if key not in known}
    latest = -float("inf")
    for rank, commit in enumerate(line):  # A rebase, or a wrong clock, can date a commit before its parent.
        latest = max(latest, first[commit].committed)
        keys[commit] = latest, float("inf"), rank
    places = {key: place for place, key in enumerate(sorted(keys, key=keys.__getitem__))}

    notes = []
    if elsewhere := [run.file for run in runs if (run.commit or run) not in places]:
        notes.append(f"On other branches, so left out: {counted(len(elsewhere), 'run')} ({first_few(elsewhere, 2)})")
    if unknown := len({run.commit for run in runs if run.commit}) - len(known):
        notes.append(f"Ordered by date, as no git repository here has them: {counted(unknown, 'commit')}")
    commits = [
        Commit(
            run.commit,
            short(run.commit) if run.commit else run.file,
            known.get(run.commit or "", ""),
            run.committed,
            parents.get(run.commit or ""),
        )
        for run in map(first.__getitem__, places)
    ]
    return Timeline(commits, [places.get(run.commit or run, -1) for run in runs], notes)


def _first_parents(repository: Path, commits: Collection[str]) -> dict[str, str]:
    """Return the first parent of each of these commits and their ancestors, parents before their children."""
    if not commits:
        return {}
    walk = ("rev-list", "--first-parent", "--topo-order", "--reverse", "--parents", "--stdin")
    lines = (line.split() for line in git(repository, *walk, given="\n".join(commits) + "\n").splitlines())
    return {commit: parents[0] if parents else "" for commit, *parents in lines}


def _latest_on_trunk(repository: Path, saved: Collection[str]) -> str | None:
    """Return the latest saved commit among the first parents of the default branch, or else of `HEAD`."""
    for ref in _TRUNKS:
        line = git(repository, "rev-list", "--first-parent", "--ignore-missing", ref, "--").split()
        if latest := next((commit for commit in line if commit in saved), None):
            return latest
    return None


def _main_line(parents: Mapping[str, str], saved: Collection[str], through: str | None) -> list[str]:
    """Return the saved commits on one line of first parents, oldest first: of those with `through`, the fullest.

    A commit on a side branch lacks what the line gained meanwhile, which would show as a step.
    """
    ranks: dict[str, tuple[bool, int]] = {}
    for commit, parent in parents.items():
        is_through, count = ranks.get(parent, (False, 0))
        ranks[commit] = is_through or commit == through, count + (commit in saved)
    line, commit = [], max(reversed(ranks), key=ranks.__getitem__, default="")
    while commit in parents:
        line.append(commit)
        commit = parents[commit]
    return [commit for commit in reversed(line) if commit in saved]

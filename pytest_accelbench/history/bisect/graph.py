"""The commits between two ends, and the lines through them. A line is a list of commits, each a parent of the next."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import BadValue
from ...gate.checkout.trees import GitFailed, git, is_shallow
from ..formats import short


@dataclass(frozen=True)
class Graph:
    good: str
    bad: str
    #: Of each commit that `bad` has and `good` lacks. Parents come before their children.
    parents: Mapping[str, Sequence[str]]

    def main_line(self) -> list[str]:
        """Follow first parents, except where only another parent leads back to `good`."""
        descendants = {self.good}
        for commit, parents in self.parents.items():
            if not descendants.isdisjoint(parents):
                descendants.add(commit)
        line = [self.bad]
        while line[-1] != self.good:
            line.append(next(each for each in self.parents[line[-1]] if each in descendants))
        return line[::-1]

    def ancestors(self, commit: str) -> set[str]:
        """Return the commit, and those of its ancestors that are in the graph."""
        found = {commit}
        for each in reversed(list(self.parents)):
            if each in found:
                found.update(self.parents[each])
        return found

    def branches(self, merge: str, present: Collection[str]) -> Iterator[list[str]]:
        """Yield the line of each branch that a merge brought in, from where it left the commits already `present`."""
        for parent in self.parents[merge]:
            line = [parent]
            while line[-1] not in present and self.parents.get(line[-1]):
                line.append(self.parents[line[-1]][0])
            if len(line) > 1:
                yield line[::-1]


def repository_of(directory: Path) -> Path:
    try:
        return Path(git(directory, "rev-parse", "--show-toplevel")).resolve()
    except GitFailed as error:
        raise BadValue(f"{directory} has no git history ({error}). Run this in the project's repository.") from None


def between(top: Path, good: str, bad: str) -> Graph:
    older, newer = _commit(top, good), _commit(top, bad)
    if older == newer:
        raise BadValue(f"{good} and {bad} are the same commit. Name an older one as GOOD.")
    try:
        fork = git(top, "merge-base", older, newer)
    except GitFailed:
        raise BadValue(f"{good} and {bad} have no commit in common.{_shallow_hint(top)}") from None
    if fork == newer:
        raise BadValue(f"{good} is newer than {bad}. Name the older commit first; --better finds what got faster.")
    if fork != older:
        raise BadValue(f"{good} is not an ancestor of {bad}. Start from where they forked: {short(fork)}.")
    listed = git(top, "rev-list", "--topo-order", "--reverse", "--parents", newer, f"^{older}", "--")
    return Graph(older, newer, {commit: parents for commit, *parents in map(str.split, listed.splitlines())})


def _commit(top: Path, ref: str) -> str:
    try:
        return git(top, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    except GitFailed:
        raise BadValue(f"{ref!r} is not a commit here. Check the name, or fetch it.{_shallow_hint(top)}") from None


def _shallow_hint(top: Path) -> str:
    return " This clone is shallow: run git fetch --unshallow." if is_shallow(top) else ""

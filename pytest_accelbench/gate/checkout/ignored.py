"""Files that the working tree uses and git ignores: lend them to the base, unless they may hold the change."""

import re
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path, PurePath

from ...errors import CannotCompare
from .changes import Changes, feeds_a_build, is_native, is_prose, stem, text_of
from .trees import folders_in

_LARGEST_COPY = 2**28


class IgnoredFiles:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._base, self._head = changes.base, changes.head
        self._started = time.time()
        self._considered: set[str] = set()
        self.copied: list[str] = []

    def copy_metadata(self) -> None:
        """Give the base an in-place install's metadata, through which its plugins and its version are found."""
        for folder in folders_in(self._head.path) if self._base.is_ours else ():
            there = self._base.path / folder.relative_to(self._head.path)
            if folder.suffix in (".egg-info", ".dist-info") and there.parent.is_dir() and not there.exists():
                shutil.copytree(folder, there)

    def copy(self, used: Collection[str], imported: Collection[str]) -> bool:
        """Lend what the head has `used` and the base lacks, or refuse. Tell whether anything was copied."""
        wanted = [name for name in sorted(used) if name not in self._considered and self._is_lacking(name)]
        self._considered.update(used)
        lendable, problems = [], []
        for name in wanted:
            producer = next(self._producers(name, imported), None)
            if self._base.is_ours and not producer:
                lendable.append(name)
            elif self._base_asks_for(name):
                why = (
                    f"it may have been made from {producer}, which has changed" if producer else "the base is your own"
                )
                problems.append(f"{name} ({why})")
        if problems:
            raise CannotCompare(
                f"The base needs a git-ignored file that only the working tree has, and cannot borrow it: "
                f"{'; '.join(problems)}. Pass --accel-gate-setup=CMD, with the command that makes it."
            )
        for name in lendable:
            source, target = self._head.path / name, self._base.path / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.stat().st_size > _LARGEST_COPY and not is_native(name):
                target.symlink_to(source)
            else:
                shutil.copy2(source, target)
        self.copied += lendable
        return bool(lendable)

    def files_at(self, paths: Collection[str]) -> set[str]:
        """Return the head's files at paths that the base looked for, or in folders of data that were listed."""
        files = set()
        for name in set(paths) - self._considered:
            here, there = self._head.path / name, self._base.path / name
            if not here.is_dir():
                files.add(name)
            elif not is_prose(f"{name}/x") and not any(here.glob("*.py")) and not self._has_filled(there):
                files |= {str(file.relative_to(self._head.path)) for file in here.iterdir() if file.suffix != ".pyc"}
        return files

    def _has_filled(self, folder: Path) -> bool:
        """Tell whether the base has made files of its own in a folder, which is then a cache."""
        names = (str(file.relative_to(self._base.path)) for file in folder.glob("*") if file.is_file())
        return any(name not in self._base.files and name not in self.copied for name in names)

    def _is_lacking(self, name: str) -> bool:
        here, there = self._head.path / name, self._base.path / name
        if name in self._head.files or there.exists() or there.is_symlink() or not here.is_file():
            return False
        # What the head wrote as it ran, the base can write for itself.
        return here.stat().st_mtime < self._started and here.parent.suffix not in (".egg-info", ".dist-info")

    def _producers(self, name: str, imported: Collection[str]) -> Iterator[str]:
        """Yield the changed files that `name` could have been made from. Code that the tests import is not such."""
        if stem(name) in ("version", "VERSION"):
            return
        candidates = [each for each in self._changes.files if each not in imported and not is_prose(each)]
        if not candidates:
            return
        word = PurePath(name).name.partition(".")[0] if is_native(name) else PurePath(name).name
        others = (each for each in self._head.files if each not in imported and not is_prose(each))
        scripts = {each: text for each in others if _mentions(text := text_of(self._head.path / each), word)}
        # An extension is named wherever it is imported, so among Python files only a build script counts.
        scripts = {each: text for each, text in scripts.items() if feeds_a_build(each) or not is_native(name)}
        is_code = is_native(name) or name.endswith(".py")
        for each in candidates:
            related = f"{stem(name)}_".startswith(f"{stem(each)}_") or each in scripts
            read_by_script = any(_mentions(text, word) for text in scripts.values() for word in _words_for(each))
            if related or read_by_script or (is_code and feeds_a_build(each)):
                yield each

    def _base_asks_for(self, name: str) -> bool:
        """Tell whether the base knows of a file at all. One that comes with the change, it does not."""
        word = PurePath(name).name.partition(".")[0]
        names = [each for each in self._base.files if not is_prose(each)]
        return any(stem(each) == stem(name) or _mentions(text_of(self._base.path / each), word) for each in names)


def _words_for(name: str) -> list[str]:
    """Return how a script would name a file that it reads: a module by itself, and data by its folder too."""
    path = PurePath(name)
    return [path.stem] if path.suffix == ".py" else [word for word in (path.name, path.parent.name) if word]


def _mentions(text: str, word: str) -> bool:
    return word in text and re.search(rf"(?<![A-Za-z0-9]){re.escape(word)}\b", text) is not None

"""Check, from what was really loaded, that each side ran its own code."""

import threading
from pathlib import Path

from ..._util.opens import OpenedFiles
from ...errors import CannotCompare
from ..protocol import BASE, HEAD, Loaded
from .changes import Changes, is_native, module_path, text_of
from .ignored import IgnoredFiles
from .installed import InstalledCopies
from .trees import folders_in


class FilesCopied(Exception):
    """The base has been given files that it lacked, so its processes must start again."""


class Provenance:
    """Collects what the two sides report loading, gives the base the git-ignored files that it lacks, or refuses."""

    def __init__(self, changes: Changes, project: Path) -> None:
        self.changes = changes
        self._copies = InstalledCopies(changes, project)
        self._own: dict[str, set[str]] = {BASE: set(), HEAD: set()}
        self._outside: dict[str, dict[str, str]] = {BASE: {}, HEAD: {}}
        self._cleared: set[tuple[str, bool]] = set()
        self._opened: set[str] = set()
        self._missed: set[str] = set()
        self._opened_or_missed: set[str] = set()
        #: The working tree's modules. Libraries that it loaded in another way are not among them.
        self._imported: set[str] = set()
        #: The base's failed imports, or `None` until it has collected.
        self._not_found: set[str] | None = None
        self._lock = threading.RLock()  # Each device has a thread.
        self._ignored = IgnoredFiles(changes) if changes.head.path == project != changes.base.path else None
        if self._ignored:
            self._ignored.copy_metadata()
        self._has_changes = bool(changes.files)  # Read before the watch begins, which would see it.
        self._watch = OpenedFiles(folders_in(project) if self._ignored else ())

    def stop_watching(self) -> None:
        """Call this once every test has run. The watch slows the head's file access a little."""
        self._watch.close()

    def add(self, side: str, loaded: Loaded) -> None:
        if loaded.foreign:
            names = ", ".join(
                f"{name or 'a library'} from the other tree ({file})" for file, name in loaded.foreign.items()
            )
            raise CannotCompare(
                f"The {side} side imported {names}. Remove what points there: an absolute path in a conftest, an "
                "ini file or the environment."
            )
        with self._lock:
            self._own[side] |= set(loaded.own)
            self._outside[side] |= loaded.outside
            if side == HEAD:
                self._imported |= {file for file, module in loaded.own.items() if module}
            else:
                self._missed |= loaded.missed
                self._not_found = {*(self._not_found or ()), *loaded.not_found, *loaded.missed}

    def note_opens(self, *, after_tests: bool = False) -> None:
        """Take in what the head has opened since the last call, as it collected or as it ran tests."""
        with self._lock:
            for path in self._watch.take():
                name = str(path.relative_to(self.changes.head.path))
                if not path.is_dir():
                    self._opened.add(name)
                elif after_tests:  # Collecting lists every folder.
                    self._missed.add(name)

    def check(self, *, after_tests: bool = False) -> None:
        """Call this when both sides have got equally far. It raises `CannotCompare` or `FilesCopied`."""
        with self._lock:
            self.note_opens(after_tests=after_tests)
            missed, self._missed = self._missed, set()
            try:
                if self._has_changes:
                    self._refuse_copies()
                if self._ignored:
                    self._opened_or_missed |= self._opened | self._ignored.files_at(missed)
                    used = self._own[HEAD] | self._opened_or_missed
                    if self._ignored.copy(used, self._own[HEAD] | self._own[BASE], self._base_needs):
                        raise FilesCopied
            finally:
                self._watch.take()  # Discard the files that these checks have opened.

    def check_unchanged_since(self, copied: int) -> None:
        """Raise `FilesCopied` if the base has been given more than `copied` files, by another device's thread."""
        if len(self.copied) > copied:
            raise FilesCopied

    def _base_needs(self, name: str) -> bool:
        """A module that comes with the change is one that the base never imports. Other files can be read unseen."""
        if self._not_found is None or name not in self._imported:
            return True
        module = module_path(name)
        return not self._not_found.isdisjoint(map(str, (name, module, *module.parents)))

    def _refuse_copies(self) -> None:
        for file, module in self._outside[HEAD].items():
            shared = file in self._outside[BASE]
            if (file, shared) in self._cleared:
                continue
            self._cleared.add((file, shared))
            source = self._copies.source_of(file, module, self._own[HEAD])
            if source and shared:
                raise CannotCompare(
                    f"Both sides imported {module or 'a library'} from {file}, which is in neither tree, so the change "
                    f"to {source} is not compared. Install the project with pip install -e and build it in place, or "
                    "give the base an environment of its own with --accel-gate-python."
                )
            if source and self._is_stale(file, source):
                raise CannotCompare(
                    f"The working tree's side imported {module} from {file}, which lacks the change to {source}. "
                    "Install the project again, or with pip install -e."
                )

    def _is_stale(self, file: str, source: str) -> bool:
        same_file = Path(file).name == Path(source).name and Path(file).parent.name == Path(source).parent.name
        return same_file and not is_native(file) and text_of(Path(file)) != self.changes.texts(source)[1]

    @property
    def copied(self) -> list[str]:
        return self._ignored.copied if self._ignored else []

    @property
    def unloaded(self) -> list[str]:
        """The changed files, if neither side has loaded any of them."""
        read = {name for name in self._opened if not name.endswith(".py")}  # git and tracebacks read those too.
        loaded = self._own[BASE] | self._own[HEAD] | read
        return self.changes.files if loaded.isdisjoint(self.changes.files) else []

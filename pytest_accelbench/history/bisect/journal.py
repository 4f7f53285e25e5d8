"""The comparisons made so far, kept outside the repository, so that an interrupted search can go on."""

import hashlib
import json
import os
import platform
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import msgspec

from ...report.schema import Judgement


class Compared(msgspec.Struct):
    """What is kept of one comparison."""

    judgements: dict[str, Judgement] = {}
    #: The node id of each case whose test ran at the head.
    tests: dict[str, str] = {}
    notes: list[str] = []
    #: Why the two could not be compared at all.
    failure: str | None = None


def digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def contents(files: Iterable[Path]) -> str:
    return digest(*((file, hashlib.sha256(file.read_bytes()).digest()) for file in sorted(files) if file.is_file()))


class Journal:
    def __init__(self, command: object, say: Callable[[str], None]) -> None:
        """It is found again only by the same `command`, on the same machine, with the same packages."""
        packages = sorted(f"{each.name} {each.version}" for each in metadata.distributions())
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        name = digest(command, platform.node(), sys.executable, packages)
        self._file = cache / "pytest-accelbench" / f"bisect-{name}.jsonl"
        self._say = say
        self.is_kept = True
        self.entries: dict[str, Compared] = {}
        with suppress(OSError):
            for line in self._file.read_bytes().splitlines():
                with suppress(ValueError, TypeError, msgspec.ValidationError):  # A kill may have cut it short.
                    key, compared = json.loads(line)
                    self.entries[key] = msgspec.convert(compared, Compared)

    def add(self, key: str, compared: Compared) -> None:
        self.entries[key] = compared
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a") as file:
                file.write(f"\n{json.dumps([key, msgspec.to_builtins(compared)])}")
        except OSError as error:
            if self.is_kept:
                self._say(f"{self._file} cannot be written ({error.strerror}), so an interrupted search starts again")
            self.is_kept = False

    def discard(self) -> None:
        with suppress(OSError):
            self._file.unlink()

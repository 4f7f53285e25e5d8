"""Find the saved runs in folders, and open those that are compressed."""

import bz2
import gzip
import lzma
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from ...errors import BadValue
from ...report import saved

_DECOMPRESSORS: dict[str, Callable[[str], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class Listing(NamedTuple):
    """Every file under the sources, each once, however many links lead to it."""

    #: Those that were named, or have `.json` in their names, or cannot be looked at.
    runs: list[str]
    others: list[str]


def listing(sources: Sequence[str]) -> Listing:
    found, seen = Listing([], []), set[str]()
    for source in sources:
        if not os.path.lexists(source):
            raise BadValue(f"{source} does not exist. Name saved runs, or folders that hold them.")
    for source in sorted(sources, key=os.path.isdir):  # A file that is named is a run, whatever its name.
        for file in _walk(source, seen):
            is_run = file == source or ".json" in PurePath(file.lower()).suffixes or not os.path.isfile(file)
            (found.runs if is_run else found.others).append(file)
    return found


def _walk(path: str, seen: set[str]) -> Iterator[str]:
    """Follow links. A broken link, or a folder that cannot be listed, is yielded so that it is named as left out."""
    if (real := os.path.realpath(path)) in seen:
        return
    seen.add(real)
    try:
        names = os.listdir(path)
    except OSError:
        yield path
        return
    for name in sorted(set(names) - {".git"}):
        yield from _walk(os.path.join(path, name), seen)


def document(file: str) -> dict[str, Any]:
    """Return a saved run's JSON, or raise `BadValue` with the rest of a sentence about the file."""
    suffix = PurePath(file.lower()).suffix
    if suffix not in _DECOMPRESSORS:
        return saved.document(file)
    with tempfile.NamedTemporaryFile() as plain:
        try:
            with _DECOMPRESSORS[suffix](file) as stream:
                plain.write(stream.read(saved.SIZE_LIMIT + 1))
            plain.flush()
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise BadValue(f"cannot be decompressed: {error}") from None
        return saved.document(plain.name)

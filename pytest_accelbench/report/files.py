"""Report files: refused early if they cannot be written, and replaced whole."""

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from .._util.files import replace, unwritable
from ..errors import BadValue
from . import markdown, records
from .runs import Run


def _html(runs: Sequence[Run]) -> str:
    from .page import render  # It imports the report extra.

    return render(runs)


_FORMATS: dict[str, Callable[[Sequence[Run]], str]] = {
    ".md": markdown.render,
    ".csv": records.as_csv,
    ".json": records.as_json,
    ".html": _html,
}


def missing_extra() -> str | None:
    absent = " ".join(name for name in ("jinja2", "matplotlib") if not find_spec(name))
    return f"An HTML report needs the extra pytest-accelbench[report]: pip install {absent}" if absent else None


def check(file: str, taken: Iterable[str | os.PathLike[str]]) -> None:
    """Raise `BadValue` unless a report can go to `file`. `taken` are the files that the command reads or writes."""
    suffix, target = Path(file).suffix.lower(), Path(os.path.realpath(file))
    if suffix not in _FORMATS:
        raise BadValue(f"{file} does not name a format. End it in one of {', '.join(_FORMATS)}.")
    if str(target) in map(os.path.realpath, taken):
        raise BadValue(f"{file} would replace the results themselves. Give the report a name of its own.")
    if suffix == ".html" and (why := missing_extra()):
        raise BadValue(why)
    try:
        with suppress(FileNotFoundError):
            target.stat()  # From Python 3.14, exists() hides errors such as a name that is too long.
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise BadValue(f"{file} is {'read-only' if target.is_file() else 'not a file'}. Choose another path.")
        with tempfile.TemporaryFile(dir=next(folder for folder in target.parents if folder.exists())):
            pass
    except OSError as error:
        raise unwritable(file, error) from None


def write(file: str, runs: Sequence[Run]) -> None:
    replace(file, _FORMATS[Path(file).suffix.lower()](runs))

"""What the reports of `history` and `bisect` share."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .._util import files
from ..report.cells import printable
from ..report.records import csv_cell
from ..results import SCHEMA

T = TypeVar("T")


class Ending(NamedTuple):
    """A command's exit status, and its lines for the standard output and for the standard error."""

    status: int
    lines: Sequence[str]
    problems: Sequence[str] = ()


def short(commit: str) -> str:
    return commit[:10]


def write(outputs: Iterable[str], found: T, formats: Mapping[str, Callable[[T], str]]) -> None:
    for output in outputs:
        files.replace(output, formats[Path(output).suffix.lower()](found))


def as_json(**parts: object) -> str:
    return json.dumps({"schema": SCHEMA, **parts}, indent=2, allow_nan=False) + "\n"


def as_csv(columns: Sequence[str], records: Iterable[Mapping[str, Any]]) -> str:
    """A record's `interval` fills the columns `change_low` and `change_high`."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    for record in records:
        low, high = record["interval"] or (None, None)
        values = {**record, "change_low": low, "change_high": high}
        writer.writerow(csv_cell(values.get(column)) for column in columns)
    return text.getvalue()


def as_html(template: str, **values: object) -> str:
    import jinja2  # It is in the report extra.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(short=short, **values)

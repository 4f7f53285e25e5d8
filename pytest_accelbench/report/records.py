"""Cases as flat records, in seconds and bytes: for CSV, JSON and JUnit properties."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from ..results import SCHEMA, Counts
from .cells import printable
from .runs import CaseResult, Run

_GATE = (
    *("verdict", "change", "interval", "threshold", "fails", "accepted", "reason", "pairs"),
    *("base_time", "head_time", "base"),
)
_FIGURES = ("speedup", "speedup_interval", "tflops", "gbps", "peak_memory", "compile_time")


def record(case: CaseResult) -> dict[str, Any]:
    return {
        **{name: getattr(case.gate, name, None) for name in _GATE},
        "median": case.median,
        "median_interval": case.interval,
        **{name: getattr(case, name) for name in _FIGURES},
        **{name: case.counts.get(name) for name in Counts()},
        "warnings": ", ".join(case.warnings) or None,
        "device": case.device,
    }


def flat(case: CaseResult) -> dict[str, Any]:
    """Return the record with each interval as two values."""
    values = {}
    for name, value in record(case).items():
        if name.endswith("interval"):
            stem = name.removesuffix("interval") or "change_"
            values[f"{stem}low"], values[f"{stem}high"] = value or (None, None)
        else:
            values[name] = value
    return values


def _worst_first(run: Run) -> list[CaseResult]:
    return [*(case for case, _ in run.judged), *(case for case in run.cases if not case.gate)]


def as_json(runs: Sequence[Run]) -> str:
    outcomes = {run.passed for run in runs}
    report = {
        "schema": SCHEMA,
        "passed": False if False in outcomes else None if None in outcomes else True,
        "problems": [problem for run in runs for problem in run.problems],
        "cases": [
            {"id": case.id, "run": run.source or None, **record(case)} for run in runs for case in _worst_first(run)
        ],
    }
    return json.dumps(report, indent=2, allow_nan=False) + "\n"


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text  # Or a spreadsheet would evaluate it.


def as_csv(runs: Sequence[Run]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)  # Quotes keep an id whole where ";" is the separator.
    writer.writerow(["id", "run", *flat(CaseResult(""))])
    for run in runs:
        writer.writerows(map(_cell, [case.id, run.source, *flat(case).values()]) for case in _worst_first(run))
    return text.getvalue()

"""A case's measurements as rows of pytest-benchmark's results."""

from typing import Any

import torch

from .._compat import pytest_benchmark
from ..collection.cases import CASE
from ..measure.figures import saved_form
from ..results import SCHEMA, Row
from .context import CaseContext

AXES = ("device", "mode", "precision", "compile")
_BUDGET = {True: "met", False: "exceeded", None: None}


def rows_of(context: CaseContext) -> list[Row]:
    """Return a row for each measurement. Tracked figures go with a lone one, and else get a row without samples."""
    tracked = {"tracked": {name: vars(each) for name, each in context.tracked.items()}} if context.tracked else {}
    rows = []
    for key, measured in context.measured.items():
        measurement = measured.measurement
        ours = {
            **measured.info.settings,
            "compile": measured.compiler,
            "inputs": measured.info.inputs,
            "checked": measured.checked,
            "notes": measurement.notes,
            **saved_form(measurement),
            "over_eager": not key and measurement.speedup is not None,
            "pace": context.pace,
            "budget": _BUDGET[context.within_budget.get(key)],
            **({} if key else tracked),
        }
        rows.append(_row(context, key, list(measurement.samples), measurement.calls_per_sample, ours))
    if tracked and "" not in context.measured:
        assert context.backend
        values = context.backend.id, context.spec.mode, context.precision.name, context.compiler.name
        ours = {**dict(zip(AXES, values, strict=True)), "threads": torch.get_num_threads(), **tracked}
        rows.append(_row(context, "", [], 0, ours))
    return rows


def _row(context: CaseContext, key: str, samples: list[float], calls: int, ours: dict[str, Any]) -> Row:
    backend, benchmark, spec = context.backend, context.benchmark, context.spec
    assert backend
    params = {axis: ours[axis] for axis in AXES}
    if spec.threads:
        params["threads"] = spec.threads
    params |= {name: value for name, value in (benchmark.params or {}).items() if name != CASE}
    ours = {
        "schema": SCHEMA,
        "key": key,
        **ours,
        "device_name": context.device_name,
        "emulated": backend.emulated,
        "versions": backend.versions(),
        "size": context.size,
        "mesh": dict(spec.marks.spmd) if spec.marks.spmd else None,
    }
    return pytest_benchmark.row(benchmark, key, samples, calls, params, ours)

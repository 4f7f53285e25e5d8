"""A case's measurements as rows of pytest-benchmark's results."""

from .._compat import pytest_benchmark
from ..collection.cases import CASE
from ..measure.figures import saved_form
from ..results import SCHEMA, Row
from .context import CaseContext

AXES = ("device", "mode", "precision", "compile")
_BUDGET = {True: "met", False: "exceeded", None: None}


def rows_of(context: CaseContext) -> list[Row]:
    backend, benchmark, mesh = context.backend, context.benchmark, context.spec.marks.spmd
    assert backend
    own_params = {name: value for name, value in (benchmark.params or {}).items() if name != CASE}
    rows = []
    for key, measured in context.measured.items():
        settings = {**measured.facts.settings, "compile": measured.compiler}
        ours = {
            "schema": SCHEMA,
            **settings,
            "device_name": context.device_name,
            "emulated": backend.emulated,
            "versions": backend.versions(),
            "size": context.size,
            "mesh": dict(mesh) if mesh else None,
            "inputs": measured.facts.inputs,
            "checked": measured.checked,
            "notes": measured.measurement.notes,
            **saved_form(measured.measurement),
            "budget": _BUDGET[context.within_budget.get(key)],
        }
        params = {**{axis: settings[axis] for axis in AXES}, **own_params}
        samples = list(measured.measurement.samples)
        rows.append(pytest_benchmark.row(benchmark, key, samples, measured.calls, params, ours))
    return rows

"""A small gate gives the right verdicts."""

import os
from typing import Any

import pytest

from ..report import cells
from . import small_gate
from .outcomes import fail, inconclusive, lacking
from .subject import Subject
from .workload import size_for

_RIGHT = {"same": "unchanged", "more": "regressed"}


def _is_right(name: str, case: dict[str, Any]) -> bool:
    is_slower = (case["change"] or 0) > case["threshold"]  # A count alone can make a case regress.
    return bool(case["verdict"] == _RIGHT[name] and is_slower == (name == "more"))


def _describe(case: dict[str, Any]) -> str:
    if case["change"] is None:
        return f"{case['verdict']} ({case['reason']})"
    return f"{case['verdict']} {cells.change(case['change'], None)}"


def test_the_gate_is_green_on_identical_code_and_red_on_more_work(
    subject: Subject, pytestconfig: pytest.Config
) -> None:
    if os.name != "posix":
        lacking("the gate needs Linux or macOS")
    if subject.backend.exclusive:
        pytest.skip("one process at a time can hold the device, and this one does")
    size, wrong = size_for(subject.backend), set(_RIGHT)
    for _ in range(2):  # The gate may be wrong in one run of a hundred, so a wrong verdict has to repeat.
        with subject.alone():
            cases = small_gate.run_gate(pytestconfig, subject.backend.id, size)
        figure = f"identical: {_describe(cases['same'])}; 20% more: {_describe(cases['more'])}"
        doubtful = {name for name, case in cases.items() if not _is_right(name, case)}
        wrong &= {name for name in doubtful if cases[name]["verdict"] != "inconclusive"}
        if not wrong:
            break
    if wrong:
        fail(figure)
    if doubtful:
        inconclusive(figure)
    subject.report(figure)

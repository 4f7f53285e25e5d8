"""Tests that the doctor runs, each in a pytest of its own. They write what they find to a file."""

import json
import os
from pathlib import Path
from typing import Any

import pytest
import torch

from ..collection.devices import devices_of
from ..conformance import probes
from ..conformance.outcomes import INCONCLUSIVE, first_line
from ..conformance.subject import Subject

_CHECKS = {"time": probes.time, "peak memory": probes.peak_memory, "FLOPs": probes.flops, "transfers": probes.transfers}


def _answer(found: object) -> None:
    Path(os.environ["ACCELBENCH_ANSWER"]).write_text(json.dumps(found))


def test_survey(pytestconfig: pytest.Config) -> None:
    """Look for every device, and open none."""
    registry = devices_of(pytestconfig).registry
    backends = {name: registry.find(name) for name in registry.names()}
    _answer({name: {"missing": it.missing(), "expected": it.is_expected()} for name, it in backends.items()})


def _checked(subject: Subject) -> dict[str, object]:
    right, unproven, wrong = [], {}, {}
    for name, check in _CHECKS.items():
        try:
            check(subject)
            right.append(name)
        except pytest.skip.Exception as skip:
            outcome, _, why = first_line(skip).partition(": ")
            if outcome == INCONCLUSIVE:
                unproven[name] = why
        except (pytest.fail.Exception, Exception) as error:
            wrong[name] = first_line(error)
    return {"right": right, "unproven": unproven, "wrong": wrong}


def test_device(device: object, benchmark: Any, request: pytest.FixtureRequest) -> None:
    """Measure something, see which figures come back, and check those that can be checked quickly."""
    subject = Subject(benchmark, request)
    backend = subject.backend
    with subject.case(precision="auto") as accelbench:
        measured = accelbench(torch.matmul, torch.ones(64, 64), torch.ones(64, 64))
    counts = measured.counts
    figures = {
        "time": measured.median,
        "peak memory": measured.peak_memory,
        "FLOPs": measured.flops,
        "graphs": counts.graphs,
        "fallbacks": counts.fallbacks,
        "transfers": counts.bytes_to_device,
        "collectives": counts.collectives,
        "XLA counters": "counter" in backend.meter.answers or None,
    }
    _answer(
        {
            "name": backend.device_name(),
            "count": backend.count(),
            "timers": backend.timers,
            "compiler": backend.default_compiler,
            "known": [name for name, value in figures.items() if value is not None],
            "unknown": [name for name, value in figures.items() if value is None],
            **_checked(subject),
        }
    )

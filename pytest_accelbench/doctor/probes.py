"""Tests that the doctor runs, each in a pytest of its own. They write what they find to a file."""

import json
import os
from pathlib import Path

import pytest
import torch

from ..collection.devices import devices_of
from ..execution.bench import AccelBench


def _answer(found: object) -> None:
    Path(os.environ["ACCELBENCH_ANSWER"]).write_text(json.dumps(found))


def test_survey(pytestconfig: pytest.Config) -> None:
    """Look for every device, and open none."""
    registry = devices_of(pytestconfig).registry
    backends = {name: registry.find(name) for name in registry.names()}
    _answer({name: {"missing": it.missing(), "expected": it.is_expected()} for name, it in backends.items()})


def test_device(pytestconfig: pytest.Config, accelbench: AccelBench) -> None:
    """Measure something, and see which figures come back."""
    (backend, _), *_ = devices_of(pytestconfig).selected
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
        }
    )

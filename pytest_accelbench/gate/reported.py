"""What a side reports only with its test's result: tracked figures, and cold compile time."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from ..measure.timing.sampling import CallInfo
from ..results import Tracked
from ..workers.reports import RemoteResult
from .entry import Observation
from .readings import COMPILE_TIME, Read


def with_readings(seen: Mapping[str, Observation], result: RemoteResult) -> dict[str, Observation]:
    """Add them to what was seen at the benchmark. Tracked figures that belong to no timed call are a case too."""
    observations = dict(seen)
    reports = json.loads(result.finished.reports) if result.finished else ()
    for row in (row for report in reports for row in report.get("accelbench", {}).get("rows", ())):
        saved = row["extra_info"]["accelbench"]
        if readings := _readings(saved):
            observation = seen.get(saved["key"]) or Observation(CallInfo("", {}), is_timed=False)
            observations[saved["key"]] = dataclasses.replace(observation, readings=readings)
    return observations


def _readings(saved: Mapping[str, Any]) -> Read:
    readings: dict[str, Tracked | None] = {name: Tracked(**each) for name, each in saved.get("tracked", {}).items()}
    if saved.get("compile_cache") == "cold":
        readings[COMPILE_TIME] = None if saved[COMPILE_TIME] is None else Tracked(saved[COMPILE_TIME], "lower")
    return readings

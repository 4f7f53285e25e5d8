"""pytest-cov in children: each measures into a file of its own, which the parent's pytest-cov combines."""

import os
import sys
import uuid

import pytest

#: Through these, pytest-cov before 7 would start a second measurement in each child.
SUBPROCESS_VARIABLES = "COV_CORE_"


def data_file() -> str | None:
    """Return the file that this process's coverage will end up in, if any is being measured."""
    coverage = sys.modules.get("coverage")
    current = coverage and coverage.Coverage.current()
    return os.path.abspath(current.get_option("run:data_file")) if current else None


def measure_into(early_config: pytest.Config, combined: str) -> None:
    """Call this in a child before pytest-cov starts. Reporting, and any minimum, are left to the parent."""
    options = early_config.known_args_namespace
    if getattr(options, "cov_source", None):
        os.environ["COVERAGE_FILE"] = f"{combined}.accelbench-{uuid.uuid4().hex}"
        options.cov_report, options.cov_fail_under, options.cov_append = {"": None}, 0, False
        vars(options).update(numprocesses=0, distload=False, dist="no")

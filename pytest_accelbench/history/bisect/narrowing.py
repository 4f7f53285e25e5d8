"""A plugin for the gate's sides: it keeps only the tests that are still searched for, and notes what fails to load."""

import json
import os
from pathlib import Path

import pytest

from ...workers.remote import Remote
from ...workers.role import parent_of

#: Names a folder. Its file `tests`, if there is one, lists the node ids to keep, and `errors` is added to.
FOLDER = "ACCELBENCH_BISECT"


def cause_of(report: pytest.CollectReport) -> str:
    return report.longreprtext.strip().rpartition("\n")[2].removeprefix("E ").strip()


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        with Path(os.environ[FOLDER], "errors").open("a") as errors:
            errors.write(json.dumps([report.nodeid, cause_of(report)]) + "\n")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    side, listed = parent_of(config), Path(os.environ[FOLDER], "tests")
    if isinstance(side, Remote) and listed.exists():
        wanted = set(json.loads(listed.read_text()))
        items[:] = [item for item in items if side.parents_id(item.nodeid) in wanted]

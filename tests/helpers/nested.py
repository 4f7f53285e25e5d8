"""The outcome of a nested pytest, and the names of the tests in a sample."""

import ast
import json
import xml.etree.ElementTree as ET
from dataclasses import dataclass
from pathlib import Path

import pytest


def inner_tests(beside, sample, *, but=()):
    """Return the tests' names in `samples/SAMPLE.py`, so that each can be reported as an outer test of its own."""
    tree = ast.parse((Path(beside).parent / "samples" / f"{sample}.py").read_text())
    names = [node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    assert set(but) <= set(names)
    return [name for name in names if name.startswith("test_") and name not in but]


@dataclass
class Ran:
    """What a nested pytest did. Each assertion returns it, so that they can be chained."""

    status: int
    output: str
    #: By test name: "passed", "skipped", "failure" or "error", and the text that came with it.
    tests: dict
    rows: dict
    #: Where its files are.
    folder: Path

    @property
    def prose(self):
        """The output as one line, for sentences that may have been wrapped."""
        return " ".join(self.output.split())

    def outcomes(self):
        return {name: outcome for name, (outcome, _) in self.tests.items()}

    def passes(self, count):
        assert (self.status, list(self.outcomes().values())) == (0, ["passed"] * count), self.output
        return self

    def _cases(self, name):
        cases = {key: each for key, each in self.tests.items() if name in (key, key.partition("[")[0])}
        assert cases, f"{name} did not run:\n{self.output}"
        return cases

    def passed(self, name):
        """Assert that one inner test passed in each of its cases, whatever the others did."""
        for key, (outcome, text) in self._cases(name).items():
            assert outcome == "passed", f"{key}: {text}"
        return self

    def skipped(self, name, phrase):
        ((outcome, text),) = self._cases(name).values()
        assert outcome == "skipped", self.output
        assert phrase in text
        return self

    def fails(self, name, *phrases):
        ((outcome, text),) = self._cases(name).values()
        assert self.status == 1, self.output
        assert outcome in ("failure", "error"), self.output
        for phrase in phrases:
            assert phrase in text, text
        return self

    def refuses(self, *phrases):
        assert (self.status, self.tests) == (4, {}), self.output
        for phrase in phrases:
            assert phrase in self.output, self.output

    def figures(self, name):
        (row,) = [row for key, row in self.rows.items() if name in (key, key.partition("[")[0])]
        return row["extra_info"]["accelbench"]


def read_run(status, output, directory, folder):
    junit, saved = directory / "junit.xml", directory / "rows.json"
    tests, rows = {}, []
    for case in ET.parse(junit).iter("testcase") if junit.exists() else ():
        events = [each for each in case if each.tag in ("failure", "error", "skipped")]
        text = "\n".join(f"{each.get('message')}\n{each.text}" for each in events)
        if case.get("name"):
            tests[case.get("name")] = (events[0].tag if events else "passed", text)
    if saved.exists() and saved.stat().st_size:
        rows = json.loads(saved.read_text(), parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))[
            "benchmarks"
        ]
    junit.unlink(missing_ok=True)
    saved.unlink(missing_ok=True)
    return Ran(status, output, tests, {row["name"]: row for row in rows}, folder)

import json
import re
import shutil
import subprocess
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest

SAMPLES = Path(__file__).parent / "samples"


class Project:
    """A git repository whose benchmarks cost what `lib.COSTS` says, on the scripted clock.

    Costs are in tenths of a second. With calls that long, the gate's unbroken run takes only five real turns.
    """

    def __init__(self, path, run, report):
        self.path, self._run, self._report = path, run, report
        self._notes = report.with_name("notes")
        self.git("init", "-q", "-b", "main")
        self.write(".gitignore", "__pycache__\n.pytest_cache\nstdout\nstderr\nrunpytest*\n.benchmarks")

    def git(self, *args, cwd=None):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        return subprocess.run(["git", *identity, *args], cwd=cwd or self.path, check=True, capture_output=True).stdout

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))
        # A file rewritten within a second would go unnoticed.
        shutil.rmtree((self.path / name).parent / "__pycache__", ignore_errors=True)

    def sample(self, name, file="test_it.py", **constants):
        """Write `samples/NAME.py` to `file`, with other values for some of its top-level constants."""
        text = (SAMPLES / f"{name}.py").read_text()
        for constant, value in constants.items():
            (line,) = re.findall(f"^{constant} = .*\n", text, re.MULTILINE)
            text = text.replace(line, f"{constant} = {value!r}\n")
        self.write(file, text)

    def tests(self, file="test_ops.py"):
        self.sample("ops", file)

    def costs(self, file="lib.py", **costs):
        work = "def work(name):\n    scripted.spend(COSTS[name] / 10)\n    return name\n"
        self.write(file, f"import scripted\nCOSTS = {costs}\n{work}")

    def take_notes(self):
        """Give the tests `notes.note(name)`. A run's `notes` are then there by side and name."""
        self.sample("notes", "notes.py", LOG=str(self._notes), HEAD=str(self.path))

    def commit(self, message="Change"):
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)

    def gate(self, *args, ref="main", **options):
        self._report.unlink(missing_ok=True)
        ran = self._run(None, f"--accel-gate={ref}", f"--accel-report={self._report}", *args, **options)
        ran.report = json.loads(self._report.read_text()) if self._report.exists() else {"cases": []}
        ran.cases = {case["id"].partition("::")[2]: case for case in ran.report["cases"] if case["verdict"]}
        ran.verdicts = {
            name: case["verdict"] + (" (accepted)" if case["accepted"] else "") for name, case in ran.cases.items()
        }
        ran.notes = {"base": defaultdict(list), "head": defaultdict(list)}
        for note in map(json.loads, self._notes.read_text().splitlines() if self._notes.exists() else ()):
            ran.notes[note["side"]][note["name"]].append(SimpleNamespace(**note))
        return ran


@pytest.fixture
def project(pytester, run, tmp_path_factory, monkeypatch):
    temporary = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    yield Project(pytester.path, run, tmp_path_factory.mktemp("report") / "gate.json")
    assert not list(temporary.glob("accelbench-*")), "the gate left a temporary tree"


@pytest.fixture
def simple(project):
    project.costs(a=1)
    project.tests()
    project.commit()
    return project

import json
import subprocess
import tempfile
import textwrap

import pytest

TESTS = """
import sys, pytest, scripted, lib
pytestmark = pytest.mark.benchmark(timer=scripted.clock)
@pytest.mark.parametrize("name", lib.COSTS)
def test_op(benchmark, name):
    assert benchmark(lib.work, name) == name and "torch" not in sys.modules
"""


class Project:
    """A git repository whose benchmarks cost what `lib.COSTS` says, on the scripted clock."""

    def __init__(self, path, run, report):
        self.path, self._run, self._report = path, run, report
        self.git("init", "-q", "-b", "main")
        self.write(".gitignore", "__pycache__\n.pytest_cache\nstdout\nstderr\nrunpytest*\n.benchmarks")

    def git(self, *args, cwd=None):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        return subprocess.run(["git", *identity, *args], cwd=cwd or self.path, check=True, capture_output=True).stdout

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))

    def tests(self, name="test_ops.py", more=""):
        self.write(name, TESTS + textwrap.dedent(more))

    def costs(self, file="lib.py", **costs):
        work = "def work(name):\n    scripted.spend(COSTS[name] / 1000)\n    return name\n"
        self.write(file, f"import scripted\nCOSTS = {costs}\n{work}")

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
        return ran


@pytest.fixture
def project(pytester, run, tmp_path_factory, monkeypatch):
    temporary = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # A file rewritten within a second would go unnoticed.
    yield Project(pytester.path, run, tmp_path_factory.mktemp("report") / "gate.json")
    assert not list(temporary.glob("accelbench-*")), "the gate left a temporary tree"


@pytest.fixture
def simple(project):
    project.costs(a=1)
    project.tests()
    project.commit()
    return project

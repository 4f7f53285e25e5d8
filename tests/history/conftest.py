import json
import subprocess
import textwrap
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

import pytest

from pytest_accelbench import cli


class Repository:
    def __init__(self, path):
        self.path = path
        path.mkdir()
        self.git("init", "-q", "-b", "main")

    def git(self, *args):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        done = subprocess.run(["git", *identity, *args], cwd=self.path, check=True, capture_output=True, text=True)
        return done.stdout.strip()

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))

    def commit(self, subject="Change"):
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", subject)
        return self.git("rev-parse", "HEAD")


@pytest.fixture
def repository(tmp_path, monkeypatch):
    made = Repository(tmp_path / "project")
    monkeypatch.chdir(made.path)
    return made


@dataclass
class Shown:
    status: int
    out: str
    err: str
    report: dict | None

    def steps(self, *keys):
        return [tuple(step[key] for key in keys) for step in self.report["steps"]]


class Archive:
    """A folder of made-up runs. Commit `n` is `n` hours into the year, and the files' names are in no order."""

    def __init__(self, path, capsys):
        self.path, self._capsys = path, capsys
        path.mkdir()

    @staticmethod
    def commit(number):
        return f"{number * 7919 % 65521:04x}" * 10

    def save(self, number, *entries, machine=(), **commit):
        date = (datetime(2025, 1, 1, tzinfo=timezone.utc) + timedelta(hours=number)).isoformat()
        document = {
            "machine_info": {"node": f"runner-{number}", "cpu": {"brand_raw": "Some CPU"}, **dict(machine)},
            "commit_info": {"id": self.commit(number), "time": date, "dirty": False, **commit},
            "benchmarks": [each for each in entries if "stats" in each],
            "accelbench": {"schema": 1, "untimed": [each for each in entries if "stats" not in each]},
            "datetime": date,
        }
        file = self.path / f"{len(list(self.path.iterdir())) * 37 % 1009}.json"
        file.write_text(json.dumps(document))
        return file

    @staticmethod
    def row(name, median, **ours):
        """Without `ours` it is plain pytest-benchmark's, and with `gate` alone that under the gate."""
        if ours.keys() - {"gate"}:
            ours = {"device": "cpu", "device_name": "Some CPU", "median": median, "compile_time": 0.0, **ours}
        extra = {"accelbench": {"schema": 1, **ours}} if ours else {}
        return {"fullname": name, "stats": {"median": median, "data": [median] * 3}, "extra_info": extra}

    def times(self, name, values, start=0, **more):
        for number, value in enumerate(values, start):
            self.save(number, self.row(name, value * (1 + 0.002 * (number * 7 % 5))), **more)

    def history(self, *args):
        report = self.path.parent / "history.json"
        report.unlink(missing_ok=True)
        status = cli.main(["history", str(self.path), "-o", str(report), *map(str, args)])
        return Shown(status, *self._capsys.readouterr(), json.loads(report.read_text()) if report.exists() else None)


@pytest.fixture
def archive(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.chdir(tmp_path)
    return Archive(tmp_path / "runs", capsys)

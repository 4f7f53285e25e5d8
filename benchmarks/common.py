"""Run pytest as a user does, and read what it saved."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Run:
    status: int
    seconds: float
    output: str
    rows: dict[str, dict]


def pytest(directory, *args, env=None, expect=(0,)):
    """Run pytest in `directory`. Writing the JSON costs a second, so it is left to `saving`."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *map(str, args)]
    done = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - started
    if done.returncode not in expect:
        sys.exit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return Run(done.returncode, seconds, done.stdout + done.stderr, {})


def cold_caches(directory):
    """Return an environment with empty compiler caches. Inductor keeps its headers in TMPDIR whatever else is set."""
    directory.mkdir(exist_ok=True)
    return {**os.environ, "TMPDIR": str(directory), "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor")}


def saving(directory, *args, **options):
    file = Path(directory) / "results.json"
    run = pytest(directory, *args, f"--benchmark-json={file}", **options)
    rows = {row["name"]: row for row in json.loads(file.read_text())["benchmarks"]}
    file.unlink()
    return Run(run.status, run.seconds, run.output, rows)

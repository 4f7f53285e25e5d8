"""What is installed, which devices work and what they can measure. A device that crashes costs only its own answer."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .._compat.versions import torch_problem
from ..conformance.software import installed
from ..options import Options
from ..report.files import missing_extra
from ..report.summary import wrap
from . import noise

_PATIENCE = 180
_CONFORMANCE = "pytest --pyargs pytest_accelbench.conformance"


class _ProbeFailed(Exception):
    pass


def _show(text: str, depth: int = 1) -> None:
    print("\n".join(line.text for line in wrap(text, "  " * depth)), flush=True)


def _probe(test: str, *args: str) -> Any:
    with tempfile.TemporaryDirectory(prefix="accelbench-doctor-") as scratch:
        answer, settings = Path(scratch, "answer.json"), Path(scratch, "pytest.ini")
        settings.touch()  # The project's own settings and conftest files are about its tests.
        # By name and not by path: in a clone, the child imports another copy of this package than we did.
        command = [sys.executable, "-m", "pytest", "--pyargs", f"{__package__}.probes::{test}", *args]
        command += ["--import-mode=append"]  # The default would put site-packages ahead of PYTHONPATH.
        command += ["-c", str(settings), "--noconftest", "--tb=short", "--color=no"]
        environment = {**os.environ, "ACCELBENCH_ANSWER": str(answer), "PYTEST_ADDOPTS": ""}
        try:
            done = subprocess.run(command, env=environment, capture_output=True, timeout=_PATIENCE, check=False)
        except subprocess.TimeoutExpired:
            raise _ProbeFailed(f"no answer in {_PATIENCE} s") from None
        if done.returncode == 0 and answer.exists():
            return json.loads(answer.read_text())
    output = (done.stdout + done.stderr).decode(errors="replace")
    for sign in (r"Fatal Python error: (.*)", r"^E {3}(\S.*)", r"^ERROR: (.*)", r"^([\w.]+Error: .*)"):
        if causes := re.findall(sign, output, re.MULTILINE):
            raise _ProbeFailed(causes[-1])
    raise _ProbeFailed(f"the process ended with status {done.returncode}")


def _devices() -> list[str]:
    """Show the devices, and return what is wrong with them."""
    if not find_spec("torch"):
        _show("none: torch is not installed")
        return []
    if problem := torch_problem():
        _show("unknown")
        return [problem]
    try:
        survey = _probe("test_survey")
    except _ProbeFailed as error:
        _show("unknown")
        return [f"torch or a pytest plugin does not load ({error}). Reinstall the package that this names."]
    mismatches = [f"{name}: {it['missing']}." for name, it in survey.items() if it["missing"] and it["expected"]]
    for at, name in enumerate(name for name, it in survey.items() if not it["missing"]):
        label = f"{name} (auto)" if at == 0 else name
        try:
            found = _probe("test_device", f"--accel={name}")
        except _ProbeFailed as error:
            _show(f"{label}: found, but it does not work")
            mismatches.append(f"{name}: a small matmul could not be measured: {error}")
            continue
        _show(f"{label}: {found['count']} x {found['name']}" if found["count"] > 1 else f"{label}: {found['name']}")
        _show(f"measures: {', '.join(found['known'])}", 2)
        if found["unknown"]:
            _show(f"cannot measure: {', '.join(found['unknown'])}", 2)
        _show(f"timers: {', '.join(found['timers'])}; default compiler: {found['compiler']}", 2)
        if found["right"]:
            _show(f"checked, and right: {', '.join(found['right'])}", 2)
        for figure, why in found["unproven"].items():
            _show(f"not proven: {figure}, which reads {why}", 2)
        mismatches += [
            f"{name}: its {figure} figure is wrong: {why}. For more, run: {_CONFORMANCE} --accel={name}"
            for figure, why in found["wrong"].items()
        ]
    if absent := [name for name, it in survey.items() if it["missing"]]:
        _show(f"not available: {', '.join(absent)}")
    return mismatches


def _lacking(software: dict[str, str]) -> list[str]:
    """Return what only some features need."""
    xdist = [int(part) for part in re.findall(r"\d+", software.get("pytest-xdist", ""))]
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    needs = {
        "Everything but the gate on plain benchmark tests needs PyTorch: pip install torch": not find_spec("torch"),
        f"Inductor needs a C++ compiler on the CPU: install {compiler}, or set CXX.": not shutil.which(compiler),
        "The gate needs git to compare with a ref: install it, or pass a directory.": not shutil.which("git"),
        "Timing under -n needs pytest-xdist 3.5: pip install -U pytest-xdist": bool(xdist) and xdist < [3, 5],
    }
    return [*(need for need, lacks in needs.items() if lacks), *filter(None, [missing_extra()])]


def check_up() -> bool:
    """Print the findings as they come, and tell whether nothing is mismatched."""
    software = installed()
    print("Software")
    _show(", ".join(f"{name} {version}" for name, version in software.items()))
    print("Devices", flush=True)
    mismatches = _devices()
    print("Noise", flush=True)
    _show(noise.describe(Options().gate_threshold))
    for title, lines in (("Optional", _lacking(software)), ("Mismatches", mismatches or ["none"])):
        if lines:
            print(title)
        for line in lines:
            _show(line)
    return not mismatches

"""How often the gate is wrong, and what it costs, beside pytest-benchmark's `median:5%` gate.

python benchmarks/gate.py [--quiet 30] [--noisy 15] [--slower 20]
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median

from common import pytest

NAMES = ("add", "softmax", "layer_norm", "gelu", "matmul", "mlp")
# A benchmark makes ten calls of its op. An eleventh is a slowdown of 10%, made of real work.
OPS = """
import torch
import torch.nn.functional as F

CALLS = {calls}
OPS = {{
    "add": (torch.add, [(16,), (16,)]),
    "softmax": (lambda x: x.softmax(-1), [(16, 128)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), [(256, 512), (512,), (512,)]),
    "gelu": (F.gelu, [(64, 512)]),
    "matmul": (torch.matmul, [(128, 128), (128, 128)]),
    "mlp": (lambda x, a, b: (x @ a).relu() @ b, [(64, 256), (256, 512), (512, 256)]),
}}

def make(name):
    op, shapes = OPS[name]
    calls = range(CALLS[name])

    def run(*args):
        for _ in calls:
            op(*args)

    return run, *(torch.randn(shape) for shape in shapes)
"""
TEST = """
import pytest
import ops

@pytest.mark.parametrize("name", ops.OPS)
def test_op({fixture}, name):
    {fixture}(*ops.make(name))
"""
NEIGHBOUR = """
import os, random, time
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
while True:
    until = time.monotonic() + random.uniform(0.05, 1.0)
    while time.monotonic() < until:
        pass
    time.sleep(random.uniform(0.05, 1.0))
"""


def write_ops(project, slower=None):
    (project / "ops.py").write_text(OPS.format(calls={name: 10 + (name == slower) for name in NAMES}))


@contextmanager
def neighbour():
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR]) as process:
        try:
            yield
        finally:
            process.kill()


def ours(project):
    run = pytest(project, "test_ours.py", "--accel-gate=HEAD", "--accel-report=gate.json", expect=(0, 1))
    cases = json.loads((project / "gate.json").read_text())["cases"]
    (project / "gate.json").unlink()
    verdicts = {case["id"].rpartition("-")[2].removesuffix("]"): case["verdict"] for case in cases}
    if verdicts.keys() != set(NAMES):
        sys.exit(run.output)
    return verdicts, run.seconds, run.output.count("accel-gate: process pair")


def peer(project, *, compare):
    """Run and save pytest-benchmark's side. Return the ops that it finds slower than in the run before."""
    flags = ["--benchmark-compare", "--benchmark-compare-fail=median:5%"] if compare else []
    run = pytest(project, "test_peer.py", "--benchmark-autosave", *flags, expect=(0, 1))
    return set(re.findall(r"test_op\[(\w+)\] .* has failed", run.output)), run.seconds


def trials(project, label, count, slower):
    tally, ratios = Counter(), []
    for number in range(count):
        slowed = {NAMES[number % len(NAMES)]} if slower else set()
        if slower or not number:  # On identical code, the last trial's run is this one's base.
            write_ops(project)
            _, before = peer(project, compare=False)
        write_ops(project, *slowed)
        flagged, after = peer(project, compare=True)
        verdicts, seconds, pairs = ours(project)
        red = {name for name, verdict in verdicts.items() if verdict == "regressed"}
        ratios.append(seconds / (before + after))
        before = after
        for who, found in (("ours", red), ("peer", flagged)):
            tally[who, "red"] += bool(found)
            tally[who, "caught"] += slowed <= found
            tally[who, "only"] += slowed == found
        tally["inconclusive"] += list(verdicts.values()).count("inconclusive")
        odd = {name: verdict for name, verdict in verdicts.items() if verdict != "unchanged"}
        print(f"  {label} {number + 1}: {pairs} pairs, {seconds:.0f} s, {odd}; peer {sorted(flagged)}", flush=True)
    for who in ("ours", "peer"):
        found = f"caught {tally[who, 'caught']}, that op alone {tally[who, 'only']}" if slower else tally[who, "red"]
        print(f"{label}, {who}: {'' if slower else 'red '}{found} of {count}")
    print(f"{label}, ours: inconclusive {tally['inconclusive']} of {count * len(NAMES)} cases")
    print(
        f"{label}: wall time over the peer's two runs: median {median(ratios):.2f}, most {max(ratios):.2f}", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("quiet", 30), ("noisy", 15), ("slower", 20)):
        parser.add_argument(f"--{name}", type=int, default=default, metavar="RUNS")
    runs = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as directory:
        project = Path(directory)
        write_ops(project)
        (project / "test_ours.py").write_text(TEST.format(fixture="accelbench"))
        (project / "test_peer.py").write_text(TEST.format(fixture="benchmark"))
        identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
        for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Base"]):
            subprocess.run(["git", *command], cwd=project, check=True)
        for label in ("slower", "quiet", "noisy"):
            if runs[label]:
                with neighbour() if label == "noisy" else nullcontext():
                    trials(project, label, runs[label], slower=label == "slower")


if __name__ == "__main__":
    main()

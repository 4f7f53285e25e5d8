"""The shipped suite: its wall time, false alarms, and how runs scale.

python benchmarks/suite.py [cold] [workers] [costs] [seeds] [scale] [spmd] [against]

`spmd` needs torch_xla. `against` needs another checkout of this project, named by the variable AGAINST.
"""

import os
import re
import sys
import tempfile
from pathlib import Path
from statistics import median

from common import ROOT, cold_caches, pytest

COSTS = """
import time
from pytest_accelbench.backends.cpu import CpuBackend
from pytest_accelbench.count.operators import OperatorCounter
spent = []

def timed(function):
    def wrapper(*args, **kwargs):
        started = time.perf_counter()
        result = function(*args, **kwargs)
        spent.append(time.perf_counter() - started)
        return result
    return wrapper

OperatorCounter.__init__, CpuBackend.peak_memory = timed(OperatorCounter.__init__), timed(CpuBackend.peak_memory)

def pytest_terminal_summary(terminalreporter): terminalreporter.write_line(f"cost figures: {sum(spent)}")
"""
SEEDS = """
import pytest, torch

@pytest.fixture(autouse=True, params=range(1, 21))
def seed(request): torch.manual_seed(request.param)
"""
SCALE = """
import resource, time, pytest, torch
marks = []

@pytest.mark.parametrize("n", range({}))
def test_case(accelbench, worker_id, n):
    accelbench(torch.add, torch.ones(64), torch.ones(64))
    marks.append((time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))

def teardown_module():
    (start, before), (end, after), count = marks[10], marks[-1], len(marks) - 11
    with open("marks", "a") as file: print((end - start) / count, (after - before) / count, file=file)
"""


def with_plugin(directory, source, environment=os.environ):
    (directory / "extra.py").write_text(source)
    return {**environment, "PYTHONPATH": str(directory)}


def cost_share(run):
    spent = float(re.search(r"cost figures: (\S+)", run.output)[1])
    return f"{spent / (run.seconds - spent):.1%}"


def cold(directory):
    serial = pytest(ROOT, "-p", "extra", env=with_plugin(directory, COSTS, cold_caches(directory / "caches")))
    print(f"whole suite, cold caches: {serial.seconds:.0f} s; cost figures add {cost_share(serial)}")


def workers(directory):
    cases = "-k", "inductor and (glu or norm or rope)"
    serial, spread = (pytest(ROOT, *cases, f"-n{n}", env=cold_caches(directory / n)).seconds for n in "02")
    print(f"15 Inductor cases, cold caches: {serial:.0f} s; with -n 2, {spread:.0f} s, {spread / serial:.2f} of that")


def costs(directory):
    run = pytest(ROOT, "-p", "extra", "-m", "not spmd", "--accel-compile=eager", env=with_plugin(directory, COSTS))
    print(f"eager cases: {run.seconds:.0f} s; cost figures add {cost_share(run)}")


def seeds(directory):
    flags = "--accel-precision=fp32,bf16", "-m", "fwd_bwd", "--benchmark-disable", "-n2"
    environment = with_plugin(directory, SEEDS)
    run = pytest(ROOT, "pytest_accelbench/suite/ops", "-p", "extra", *flags, env=environment, expect=(0, 1))
    print("20 seeds, fp32 and bf16, eager and compiled:", *re.findall(r"^FAILED.*", run.output, re.M), sep="\n  ")
    print(f"  {run.output.strip().splitlines()[-1]}")


def against(directory, repeats=5):
    """Time the eager cases here and in another checkout, in turn. Each tree is measured by its own plugin."""
    trees = ROOT, Path(os.environ["AGAINST"]).resolve()
    flags = "-m", "not spmd", "--accel-compile=eager"

    def seconds(tree):
        return pytest(tree, *flags, env={**os.environ, "PYTHONPATH": str(tree)}).seconds

    pairs = [[seconds(tree) for tree in trees] for _ in range(repeats)]
    ratios = sorted(ours / theirs for ours, theirs in pairs)
    ours, theirs = (median(each) for each in zip(*pairs, strict=True))
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
    print(f"eager cases: {ours:.1f} s against {theirs:.1f} s, {median(ratios):.2f} of that ({spread})")


def scale(directory):
    for cases in (200, 2000):
        (directory / "test_it.py").write_text(SCALE.format(cases))
        run = pytest(directory, "-n2", "--benchmark-max-time=0.002", "--benchmark-quiet")
        seconds, kib = zip(*(map(float, line.split()) for line in (directory / "marks").open()), strict=True)
        (directory / "marks").unlink()
        each = f"{run.seconds / cases * 1e3:.1f} ms a case in all; in a worker, {max(seconds) * 1e3:.1f} ms"
        print(f"{cases} cases, -n 2: {each} and {max(kib):.1f} KiB a case")


def spmd(directory):
    print(f"--accel=tpu -m spmd, emulated: {pytest(ROOT, '--accel=tpu', '-m', 'spmd').seconds:.0f} s")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("cold", "workers", "costs", "seeds", "scale"):
        with tempfile.TemporaryDirectory() as temporary:
            globals()[name](Path(temporary))

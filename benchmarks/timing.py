"""Are the times true, and what do they cost? Beside pytest-benchmark and torch.utils.benchmark.

python benchmarks/timing.py [xla] [waits] [small] [startup] [geglu]

`xla` needs torch_xla, and `waits` a torch that can register a device from Python.
"""

import os
import re
import sys
import tempfile
from pathlib import Path
from statistics import median, quantiles, stdev

from common import ROOT, cold_caches, pytest, saving

THREE_WAYS = """
def test_ours(accelbench, device, case):
    accelbench(*make(device, case))

def test_pytest_benchmark(benchmark, device, case):
    benchmark(*make(device, case))

def test_torch_timer(benchmark, device, case):
    fn, *args = make(device, case)
    timer = torch.utils.benchmark.Timer("fn(*args)", globals={"fn": fn, "args": args}, num_threads=2)
    try:
        benchmark.extra_info["median"] = timer.timeit(20).median if LAZY else timer.blocked_autorange().median
    except RuntimeError:  # It waits through torch.accelerator, which a Python backend refuses.
        benchmark.extra_info["median"] = float("nan")
    benchmark.pedantic(int)
"""
# A process without the plugin, which answers each line with the median time to compute and fetch the scalar.
FETCHER = """
import statistics, sys, timeit, torch

def product(a, b): return (a @ b).square().sum()

def fetch_time(a, b): return statistics.median(timeit.repeat(lambda: product(a, b).item(), number=1, repeat=5))

if __name__ == "__main__":
    import torch_xla
    inputs = [torch.randn(1024, 1024).to("xla") for _ in range(2)]
    for _ in sys.stdin: print(fetch_time(*inputs), flush=True)
"""
XLA = """
import os, statistics, subprocess, sys, pytest, torch, torch.utils.benchmark
from fetcher import fetch_time, product
LAZY = True

@pytest.fixture(params=range(5))
def case(request): pass

def make(device, case): return product, torch.randn(1024, 1024).to(device), torch.randn(1024, 1024).to(device)

@pytest.fixture(scope="module")
def outside():
    plain = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "fetcher.py"], env=plain, **pipes) as child:
        def ask():
            print(file=child.stdin, flush=True)
            return float(child.stdout.readline())
        ask()
        yield ask

@pytest.mark.parametrize("repeat", range(60))
def test_between(accelbench, benchmark, device, outside, repeat):
    fn, *args = make(device, None)
    before = fetch_time(*args), outside()
    accelbench(fn, *args)
    after = outside(), fetch_time(*args)
    benchmark.extra_info.update(inside=(before[0] + after[1]) / 2, outside=(before[1] + after[0]) / 2)
"""
WAITS = """
import time, pytest, torch, torch.utils.benchmark
LAZY = False

@pytest.fixture(params=[0, 50e-6, 1e-3, 20e-3])
def case(request):
    # A timer that does not wait leaves hours of work queued.
    if hasattr(torch, "fakedev"): request.addfinalizer(lambda: setattr(torch.fakedev, "busy_until", 0))
    return request.param

def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end: pass

def make(device, seconds):
    if device.type == "cpu":
        return (spin, seconds) if seconds else (lambda: None,)
    import fakedev
    return fakedev.occupy, seconds
"""
SMALL = """
import pytest, torch
OPS = [torch.add, torch.mul, torch.matmul, torch.maximum, lambda a, b: (a + b).softmax(-1)]

@pytest.mark.parametrize("size", [8, 16, 32, 64, 96, 128])
@pytest.mark.parametrize("op", range(len(OPS)))
def test_op({0}, op, size):
    {0}(OPS[op], torch.randn(size, size), torch.randn(size, size))
"""


def readings(run, test, suffix=""):
    rows = [row for name, row in run.rows.items() if name.startswith(f"test_{test}[") and name.endswith(f"{suffix}]")]
    return [row["extra_info"].get("median", row["stats"]["median"]) for row in rows]


def xla(directory):
    (directory / "fetcher.py").write_text(FETCHER)
    (directory / "test_it.py").write_text(XLA + THREE_WAYS)
    # The machine drifts, so each measurement is short, and has the fetches that it is divided by on both sides.
    run = saving(directory, "--accel=xla", "--accel-precision=fp32", "--benchmark-max-time=0.1", "-k", "not ours")
    rows = [row for name, row in run.rows.items() if name.startswith("test_between[")]
    truth = median(row["extra_info"]["outside"] for row in rows)
    print(f"XLA matmul, fetching the scalar: {truth * 1e3:.1f} ms")
    for where, words in {"outside": "in a process without the plugin", "inside": "in the test, with its log"}.items():
        low, middle, high = quantiles(row["stats"]["median"] / row["extra_info"][where] for row in rows)
        print(f"  ours: {middle:.3f} of a fetch {words} (quartiles {low:.3f} and {high:.3f})")
    for who in ("pytest_benchmark", "torch_timer"):
        print(f"  {who}: {median(readings(run, who)) / truth:.2g}")


def waits(directory):
    (directory / "test_it.py").write_text(WAITS + THREE_WAYS)
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests/helpers")}
    for device in ("cpu", "fakedev"):
        plugin = [] if device == "cpu" else ["-p", "fakedev"]
        run = saving(directory, *plugin, f"--accel={device}", "--accel-precision=fp32", env=environment)
        for seconds in (0, 50e-6, 1e-3, 20e-3):
            found = {who: readings(run, who, f"-{seconds}")[0] for who in ("ours", "pytest_benchmark", "torch_timer")}
            print(f"{device}, {seconds * 1e6:g} us:", ", ".join(f"{who} {t * 1e6:.2f} us" for who, t in found.items()))


def small(directory, repeats=5):
    runs = {"accelbench": [], "benchmark": []}
    for fixture in runs:
        (directory / f"test_{fixture}.py").write_text(SMALL.format(fixture))
    for _ in range(repeats):
        for fixture, done in runs.items():
            done.append(saving(directory, f"test_{fixture}.py", "--durations=0", "--durations-min=0"))
    for fixture, done in runs.items():
        cases = [[run.rows[name]["stats"]["median"] for run in done] for name in done[0].rows]
        spread = median(stdev(each) / median(each) for each in cases)
        print(f"30 small cases, {fixture}: {median(run.seconds for run in done):.1f} s, run-to-run spread {spread:.1%}")
    inside = [
        [sum(map(float, re.findall(r"^([\d.]+)s \w+ ", run.output, re.M))) for run in done] for done in runs.values()
    ]
    print(f"  time in the tests, ratio: {median(a / b for a, b in zip(*inside, strict=True)):.2f}")
    print(f"  wall time ratio: {median(a.seconds / b.seconds for a, b in zip(*runs.values(), strict=True)):.2f}")


def startup(directory, repeats=40):
    (directory / "test_it.py").write_text("import sys\ndef test_it(): assert 'torch' not in sys.modules")
    # As on a user's machine, where the rewritten modules are cached.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    pairs = [
        [pytest(directory, *flags, env=environment).seconds for flags in ([], ["-p", "no:accelbench"])]
        for _ in range(repeats)
    ]
    added, without = median(a - b for a, b in pairs), median(b for _, b in pairs)
    print(f"start-up: {added * 1e3:.1f} ms added to {without * 1e3:.0f} ms")


def geglu(directory):
    run = pytest(ROOT, "--benchmark-only", "-k", "geglu", env=cold_caches(directory))
    print(f"-k geglu, cold caches: {run.seconds:.0f} s")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("waits", "small", "startup", "geglu"):
        with tempfile.TemporaryDirectory() as temporary:
            globals()[name](Path(temporary))

"""Are the times true, and what do they cost? Beside pytest-benchmark and torch.utils.benchmark.

python benchmarks/timing.py [xla] [waits] [small] [startup] [geglu]

`xla` needs torch_xla, and `waits` a torch that can register a device from Python.
"""

import os
import re
import sys
import tempfile
from pathlib import Path
from statistics import median, stdev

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
XLA = """
import statistics, time, pytest, torch, torch.utils.benchmark
LAZY = True

@pytest.fixture(params=range(5))
def case(request): pass

def product(a, b): return (a @ b).square().sum()

def make(device, case): return product, torch.randn(1024, 1024).to(device), torch.randn(1024, 1024).to(device)

def test_fetch(benchmark, device, case):
    fn, *args = make(device, case)
    fn(*args).item()
    benchmark(lambda: fn(*args).item())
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
    (directory / "test_it.py").write_text(XLA + THREE_WAYS)
    # In order of the repeat, so that each is close in time to the fetch that it is divided by.
    (directory / "conftest.py").write_text(
        "def pytest_collection_modifyitems(items): items.sort(key=lambda i: i.name[-2])"
    )
    run = saving(directory, "--accel=xla", "--accel-precision=fp32")
    truth = readings(run, "fetch")
    print(f"XLA matmul, fetching the scalar: {median(truth) * 1e3:.1f} ms")
    for who in ("ours", "pytest_benchmark", "torch_timer"):
        ratios = sorted(each / true for each, true in zip(readings(run, who), truth, strict=True))
        print(f"  {who}: {median(ratios):.4g} of that ({ratios[0]:.4g} to {ratios[-1]:.4g})")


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

"""The CUDA timers beside Triton's `do_bench` and the profiler's kernel time. It needs a GPU to itself."""

import tempfile
from pathlib import Path

from common import saving

TEST = """
import pytest, torch, triton.testing

def kernel_time(call, calls=30):
    flush = torch.empty(2**28, dtype=torch.int8, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            flush.zero_()
            call()
            torch.cuda.synchronize()
    kernels = [each for each in profile.events() if each.device_type.name == "CUDA" and "signed char" not in each.name]
    return sum(each.device_time for each in kernels) / calls / 1e6

def ten_small(x):
    for _ in range(10):
        x = x * 2
    return x

WORK = {
    **{f"scale 2^{n}": (lambda x: x * 2, (2**n,)) for n in (22, 24, 26, 29)},
    **{f"matmul {n}": (lambda x: x @ x, (n, n)) for n in (1024, 2048, 4096, 8192)},
    "ten small kernels": (ten_small, (2**16,)),
}

@pytest.mark.parametrize("timer", [pytest.param(each, marks=pytest.mark.accel(timer=each)) for each in TIMERS])
@pytest.mark.parametrize("name", WORK)
def test_it(accelbench, benchmark, name, timer):
    fn, shape = WORK[name]
    x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    accelbench(fn, x)
    if timer == "events":
        benchmark.extra_info["do_bench"] = triton.testing.do_bench(lambda: fn(x), return_mode="median") / 1e3
        PROFILED.append((name, fn, shape))

PROFILED = []

def test_profiler(benchmark):  # Last, since it leaves launches slower.
    benchmark.pedantic(int)
    for name, fn, shape in PROFILED:
        x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        benchmark.extra_info[name] = kernel_time(lambda: fn(x))
"""
TIMERS = ("events", "cudagraph", "wall")


def main():
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "test_it.py").write_text(f"TIMERS = {TIMERS}\n{TEST}")
        rows = saving(directory, "--accel=cuda", "--benchmark-max-time=0.3").rows
    kernels = rows.pop("test_profiler")["extra_info"]
    print(f"{'microseconds':20}", *(f"{title:>10}" for title in ("profiler", "do_bench", *TIMERS)), "flags of events")
    for name, kernel in kernels.items():
        found = {row["params"]["timer"]: row["extra_info"] for row in rows.values() if row["params"]["name"] == name}
        times = kernel, found["events"]["do_bench"], *(found[timer]["accelbench"]["median"] for timer in TIMERS)
        print(f"{name:20}", *(f"{each * 1e6:10.1f}" for each in times), *found["events"]["accelbench"]["flags"])


if __name__ == "__main__":
    main()

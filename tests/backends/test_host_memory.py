"""Peak memory on the CPU is right or unknown, and measuring it disturbs nothing."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch

from pytest_accelbench._compat import profiler
from pytest_accelbench.backends.cpu import CpuBackend
from pytest_accelbench.backends.work import Work
from pytest_accelbench.errors import Unsupported
from pytest_accelbench.measure.profiles import operator_times, write_profile

pytestmark = pytest.mark.versions

MIB = 2**20


def assert_unknown(measured, cause):
    assert measured.peak_memory is None
    (note,) = measured.notes
    assert note.startswith("its peak_memory is not known")
    assert cause in note


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield pool


@pytest.mark.parametrize(
    "allocate", [lambda: torch.from_numpy(np.ones(MIB, "f")), lambda: np.ones(MIB).size, lambda: len(bytearray(MIB))]
)
def test_memory_outside_torch_makes_it_unknown(accelbench, allocate):
    assert_unknown(accelbench(lambda x: (x + 1, allocate()), torch.ones(4)), "outside torch")


def test_a_few_python_objects_leave_it_exact(accelbench):
    assert accelbench(lambda x: (-x, [str(n) for n in range(100)], np.ones(8)), torch.ones(4)).peak_memory == 16


def test_tensors_of_a_pools_thread_make_it_unknown(accelbench, pool):
    measured = accelbench(lambda x: pool.submit(x.mm, x).result() @ x, torch.ones(4, 4))
    assert_unknown(measured, "another Python thread")
    assert (measured.flops, measured.counts.ops) == (None, None)


def test_tensors_of_a_thread_that_has_ended_make_it_unknown(accelbench):
    def fn(x):
        thread = threading.Thread(target=x.repeat, args=[64])
        thread.start()
        thread.join()
        return x + 1

    assert_unknown(accelbench(fn, torch.ones(4)), "another Python thread")


def test_a_thread_that_uses_no_tensors_leaves_it_exact(accelbench, pool):
    if profiler.all_threads_options() is None:
        pytest.skip("this torch cannot say what another thread does")
    assert accelbench(lambda x: (-x, pool.submit(int).result()), torch.ones(4)).peak_memory == 16


def test_tracemalloc_is_left_as_it_was(accelbench):
    tracemalloc.start()
    try:
        assert accelbench(torch.neg, torch.ones(4)).peak_memory == 16
        assert tracemalloc.is_tracing()
    finally:
        tracemalloc.stop()


def test_freeing_an_earlier_tensor_prints_nothing(capfd):
    earlier = [torch.ones(MIB)]
    assert CpuBackend("cpu").peak_memory(Work(earlier.clear)) == 0
    assert capfd.readouterr() == ("", "")
    assert not tracemalloc.is_tracing()


def profiled_product(x):
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        product = x @ x
    assert "aten::mm" in [event.name for event in profile.function_events]
    return product


@pytest.mark.accel(mode=["fwd", "bwd"])
def test_a_call_keeps_its_own_profile(accelbench):
    assert_unknown(accelbench(profiled_product, torch.ones(4, 4)), "profiler")


def test_a_test_keeps_its_own_profile(accelbench):
    with torch.profiler.profile() as profile:
        measured = accelbench(torch.mm, torch.ones(4, 4), torch.ones(4, 4))
        torch.ones(1).sin()
    assert_unknown(measured, "profiler")
    assert {"aten::mm", "aten::sin"} <= {event.name for event in profile.events()}


@pytest.mark.parametrize("measured_step", range(4))
def test_a_scheduled_profiler_survives_in_each_of_its_phases(measured_step):
    traces = []
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=lambda done: traces.append(done.events())) as profile:
        for step in range(4):
            work = Work(lambda: (torch.ones(4).sin(), profile.step()))
            if step == measured_step:
                with suppress(Unsupported):
                    CpuBackend("cpu").peak_memory(work)
            else:
                work.run()
    (trace,) = traces
    assert "aten::sin" in [event.name for event in trace]


def test_a_call_with_its_own_profiler_gets_no_profile_of_ours(tmp_path):
    work, backend = Work(lambda: profiled_product(torch.ones(4, 4))), CpuBackend("cpu")
    assert operator_times(work, backend, 2) == {}
    write_profile(work, backend, tmp_path / "a")
    assert "profiler itself" in (tmp_path / "a.ops.txt").read_text()


def test_the_peak_does_not_depend_on_what_an_earlier_profile_left_alive():
    backend, kept = CpuBackend("cpu"), []
    backend.peak_memory(Work(lambda: kept.append(torch.ones(MIB))))  # torch remembers this block's size.
    work = Work(lambda: (kept.clear(), kept.append(torch.ones(MIB))))
    first = backend.peak_memory(work)
    kept[:] = [torch.ones(MIB + 64)]
    assert backend.peak_memory(work) == first

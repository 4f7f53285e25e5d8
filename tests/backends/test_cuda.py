"""The CUDA timers' logic against a stand-in for the driver, and on a real GPU where there is one."""

import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from pytest_accelbench.backends import cuda
from pytest_accelbench.backends.determinism import deterministic
from pytest_accelbench.backends.work import Work
from pytest_accelbench.errors import AccelError


@pytest.fixture
def gpu(monkeypatch):
    """A host and a stream, each with a clock in milliseconds. The stream records kernels during a capture."""
    state = SimpleNamespace(now=0.0, host=0.0, capturing=None, synchronized=False)

    def synchronize():
        state.host, state.synchronized = max(state.host, state.now), True

    def launch(milliseconds, on_host=0.0):
        state.synchronized = False
        state.host += on_host
        if state.capturing is None:
            state.now = max(state.now, state.host) + milliseconds
        else:
            state.capturing.append(milliseconds)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = max(state.now, state.host)

        def query(self):
            return self.at <= state.host

        def elapsed_time(self, end):
            assert state.synchronized
            return end.at - self.at

    class Graph(list):
        def replay(self):
            launch(sum(self))

        def pool(self):
            return None

    @contextmanager
    def capture(graph, pool, stream):
        state.capturing = graph
        yield
        state.capturing = None

    stream = SimpleNamespace(wait_stream=lambda other: None)
    names = {"Event": Event, "CUDAGraph": Graph, "graph": capture, "stream": nullcontext}
    names |= {"Stream": lambda: stream, "current_stream": lambda: stream}
    for name, value in {**names, "synchronize": synchronize, "_sleep": lambda cycles: launch(cycles / 2e6)}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    state.launch = launch
    return state


def event_timer(gpu, *work):
    return cuda._EventTimer(Work(*work), SimpleNamespace(zero_=lambda: gpu.launch(0.1)), lambda: gpu.host / 1000)


def test_events_leave_out_the_flush_and_the_preparation(gpu):
    timer = event_timer(gpu, lambda: gpu.launch(2), lambda: gpu.launch(30))
    assert (timer(3), timer.flags()) == (pytest.approx(0.002), ())


def test_events_leave_out_the_hosts_launches_and_say_when_they_take_longer(gpu):
    delays = iter([1, 1, 9, 1, 1])  # The third outlasts its hold, and is made again.
    timer = event_timer(gpu, lambda: [gpu.launch(0.01, on_host=each) for each in (1, next(delays))])
    assert (timer(4), timer.flags()) == (pytest.approx(0.00002), ("host-bound",))
    assert timer.host_time == pytest.approx(0.004)


def test_a_call_that_waits_for_the_gpu_is_timed_with_its_gaps(gpu):
    timer = event_timer(gpu, lambda: (gpu.launch(2), torch.cuda.synchronize(), gpu.launch(2, on_host=1)))
    assert (timer(3), timer.flags()) == (pytest.approx(0.005), ("blocking",))


@pytest.mark.parametrize("prepared", [False, True])
def test_a_graph_is_timed_for_each_call(gpu, prepared):
    timer = cuda._graph_timer(Work(lambda: gpu.launch(2), (lambda: gpu.launch(30)) if prepared else None))
    assert [timer(5), timer(5), timer(1)] == pytest.approx([0.002] * 3)


def test_a_graph_refuses_a_setup():
    with pytest.raises(AccelError, match="cannot replay setup="):
        cuda._graph_timer(Work(int, replayable=False))


def test_leases_name_the_physical_device(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 2")
    assert [cuda.CudaBackend("cuda").resource(index) for index in range(2)] == ["cuda-5", "cuda-2"]


def test_cudas_flags_are_set_and_put_back(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)

    def flags():
        cudnn, workspace = torch.backends.cudnn, os.environ.get("CUBLAS_WORKSPACE_CONFIG")
        return cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32, workspace

    before = flags()
    with deterministic("cuda"), cuda.CudaBackend("cuda").float32_matmuls(tf32=False):
        assert flags() == (True, False, False, ":4096:8")
    assert flags() == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("timer", ["events", "cudagraph", "wall"])
def test_every_timer_and_mode_on_a_real_gpu(run, timer):
    source = """
        @pytest.mark.accel(mode=["fwd", "bwd", "fwd_bwd"])
        def test_a(accelbench):
            measured = accelbench(torch.nn.Linear(4096, 4096), torch.randn(4096, 4096))
            assert measured.peak_memory and measured.tflops < 10_000
    """
    run(source, "--accel=cuda", f"--accel-timer={timer}", "--accel-verify", fresh=True).passes(3)


def test_a_gpu_that_torch_cannot_use_is_a_mismatch(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    backend = cuda.CudaBackend("cuda")
    assert not backend.is_expected()
    (tmp_path / "nvidia0").touch()
    assert backend.is_expected()
    assert ("nvidia-smi" if torch.backends.cuda.is_built() else "install a CUDA build") in backend.missing()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not backend.is_expected()

"""The share of the peak, on a scripted device of 100 GFLOP/s and 10 GB/s with a cache of 1 MiB."""

import sys

import pytest
import torch

from pytest_accelbench._util import host
from pytest_accelbench.backends.cpu import CpuBackend
from pytest_accelbench.measure import roofline

FLAGS = "--accel-roofline", "--benchmark-timer=scripted.clock"


def spend(seconds):
    sys.modules["scripted"].spend(seconds)  # Each run imports its own.


@pytest.fixture
def scripted_device(monkeypatch):
    def matmul(backend, dtype, side, transposed):
        rate = {torch.float32: 100e9, torch.bfloat16: 400e9}[dtype] / (1 if transposed else 3)
        return lambda: spend(2 * side**3 / rate)

    monkeypatch.setattr(roofline, "_peaks", {})
    monkeypatch.setattr(roofline, "_matmul", matmul)
    monkeypatch.setattr(roofline, "_copy", lambda backend, size: lambda: spend(2 * size / 10e9))
    monkeypatch.setattr(CpuBackend, "cache_size", lambda _: 2**20)


def test_a_case_gets_its_share_of_the_limit_that_binds_it(run, scripted_device):
    ran = run(
        """
        def taking(seconds, fn): return lambda *args: spend(seconds) or fn(*args)
        @pytest.mark.accel(precision=["fp32", "amp_bf16"])
        def test_matmul(accelbench):
            accelbench(taking(2 * 256**3 / 50e9, torch.mm), torch.ones(256, 256), torch.ones(256, 256))
        def test_add(accelbench): accelbench(taking(2**23 / 8e9, torch.neg), torch.ones(2**20))
        def test_matvec(accelbench):
            accelbench(taking(2**22 / 5e9, torch.mm), torch.ones(1024, 1024), torch.ones(1024, 1))
        def test_cached(accelbench): accelbench(taking(2**17 / 30e9, torch.neg), torch.ones(2**14))
        def test_partly_cached(accelbench): accelbench(taking(2**21 / 20e9, torch.neg), torch.ones(2**18))
        def test_overstated(accelbench): accelbench.using(flops=3e8)(taking(1e-3, torch.neg), torch.ones(4))
        def test_only_reads(accelbench): accelbench(taking(2**23 / 13e9, torch.sum), torch.ones(2**21))
        def test_uncounted(accelbench): accelbench(taking(1e-3, torch.fft.fft), torch.ones(64))
        """,
        *FLAGS,
    ).passes(9)

    def found(name):
        saved = ran.figures(name)
        return saved["share_of_peak"] and round(saved["share_of_peak"], 2), saved["bound"], saved["flags"]

    assert found("test_matmul[cpu-fwd-fp32-eager]") == (0.5, "compute", [])
    assert ran.figures("test_matmul[cpu-fwd-amp_bf16-eager]")["peak_tflops"] == pytest.approx(0.4)
    assert found("test_add") == (0.8, "memory", [])
    assert found("test_only_reads") == (1.3, "memory", [])
    assert found("test_matvec") == (0.5, "memory", [])
    assert found("test_cached") == found("test_partly_cached") == (None, "memory", ["in cache"])
    assert found("test_overstated") == (3, "compute", ["over peak"])
    assert found("test_uncounted") == (None, None, [])
    assert "declare using(flops=)" in ran.prose
    assert "80% memory" in ran.output


def test_the_least_bytes_are_what_must_be_read_and_written(run, scripted_device):
    run(
        """
        import time
        def size(accelbench, fn, *args):
            return accelbench(lambda *args: spend(1e-3) or fn(*args), *args).bytes // 4
        def test_inputs_parameters_and_outputs(accelbench):
            assert size(accelbench, lambda layer, x: layer(x).relu(), torch.nn.Linear(8, 16), torch.ones(2, 8)) == 16 + 144 + 32
        def test_a_copy(accelbench): assert size(accelbench, torch.Tensor.copy_, torch.ones(64), torch.ones(64)) == 128
        def test_one_tensor_twice(accelbench):
            x = torch.ones(64)
            assert size(accelbench, torch.add, x, x) == 128
        def test_rows_of_a_table(accelbench):
            assert size(accelbench, torch.nn.functional.embedding, torch.arange(4), torch.ones(1000, 8)) == 8 + 32 + 32
        def test_bags_of_rows(accelbench):
            assert size(accelbench, torch.nn.functional.embedding_bag, torch.arange(4)[None], torch.ones(1000, 8)) == 8 + 32 + 8
        @pytest.mark.parametrize("write", [
            lambda cache, at, new: cache.index_copy_(1, at, new),
            lambda cache, at, new: cache.__setitem__((slice(None), at), new),
            lambda cache, at, new: cache.scatter_(1, at.expand(8, 1), new),
        ])
        def test_a_place_in_a_cache(accelbench, write):
            assert size(accelbench, write, torch.zeros(8, 1000), torch.arange(1), torch.ones(8, 1)) == 8 + 2 + 8
        def test_a_slice(accelbench): assert size(accelbench, lambda x: x[:10] * 2, torch.ones(1000)) == 20
        def test_expanded(accelbench): assert size(accelbench, torch.neg, torch.ones(8).expand(4, 8)) == 8 + 32
        @pytest.mark.fwd_bwd
        def test_gradients(accelbench): assert size(accelbench, torch.sin, torch.ones(64)) == 4 * 64  # With the upstream one.
        TABLE = torch.ones(100, 8)
        def test_a_global(accelbench): assert size(accelbench, lambda x: x @ TABLE[:10].T, torch.ones(2, 8)) == 16 + 80 + 20
        @pytest.mark.bwd
        @pytest.mark.benchmark(timer=time.perf_counter)
        def test_backward(accelbench): assert size(accelbench, lambda x: x.exp().sin(), torch.ones(64)) == 3 * 64
        @pytest.mark.filterwarnings("ignore")
        def test_packed_weights(accelbench):
            layer = torch.ao.nn.quantized.dynamic.Linear(8, 8)
            measured = accelbench.using(flops=128)(lambda x: spend(1e-3) or layer(x), torch.ones(1, 8))
            assert (measured.bytes, measured.bound) == (None, None)
        @pytest.mark.fwd_bwd
        def test_an_optimizers_state(accelbench):
            layer = torch.nn.Linear(8, 8, bias=False)
            step = accelbench.using(optimizer=lambda each: torch.optim.SGD(each, lr=0.1, momentum=0.9))
            assert size(step, lambda layer, x: layer(x), layer, torch.ones(1, 8)) == 3 * 64 + 4 * 8
        def test_declared(accelbench): assert size(accelbench.using(bytes=400), torch.sin, torch.ones(64)) == 100
        """,
        *FLAGS,
    ).passes(16)


def test_the_real_peaks_are_measured_only_when_asked_for(run, monkeypatch):
    monkeypatch.setattr(roofline, "_peaks", {})
    monkeypatch.setattr(roofline, "_SIDES", (64,))
    monkeypatch.setattr(roofline, "_MOST_COPY", 2**20)
    source = "def test_it(accelbench): accelbench.using(flops=1e9)(torch.mm, torch.ones(8, 8), torch.ones(8, 8))"
    assert (run(source).figures("test_it")["bound"], roofline._peaks) == (None, {})
    saved = run(source, "--accel-roofline").figures("test_it")
    assert (saved["bound"], saved["peak_dtype"]) == ("compute", "float32")
    assert sorted(peak.amount for peak in roofline._peaks.values()) == [2 * 64**3, 2 * 2**20]


def test_the_cache_is_the_sum_of_the_last_level(monkeypatch, tmp_path):
    for core in range(4):
        for level, cores, size in ((2, core, "512K"), (3, core // 2, "1024K")):
            folder = tmp_path / f"cpu{core}/cache/index{level}"
            folder.mkdir(parents=True)
            for name, value in {"level": level, "shared_cpu_list": cores, "size": size}.items():
                (folder / name).write_text(f"{value}\n")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    monkeypatch.setattr(host, "CPUS", tmp_path)
    assert host.host_cache_size() == 2 * 2**20
    monkeypatch.setattr(host, "CPUS", tmp_path / "absent")
    assert host.host_cache_size() is None

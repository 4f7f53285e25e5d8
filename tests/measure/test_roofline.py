"""The share of the peak, on a scripted device of 100 GFLOP/s and 10 GB/s with a cache of 1 MiB."""

import time

import pytest
import scripted
import torch
import torch.nn.functional as F
from scripted import spend

from pytest_accelbench._util import host
from pytest_accelbench.backends.cpu import CpuBackend
from pytest_accelbench.measure import roofline
from pytest_accelbench.measure.plan import FULL, Stage

pytestmark = pytest.mark.benchmark(timer=scripted.clock)

TABLE = torch.ones(100, 8)


@pytest.fixture
def scripted_device(monkeypatch):
    def matmul(backend, dtype, side, transposed):
        rate = {torch.float32: 100e9, torch.bfloat16: 400e9}[dtype] / (1 if transposed else 3)
        return lambda: spend(2 * side**3 / rate)

    monkeypatch.setattr(roofline, "_peaks", {})
    monkeypatch.setattr(roofline, "_matmul", matmul)
    monkeypatch.setattr(roofline, "_copy", lambda backend, size: lambda: spend(2 * size / 10e9))
    monkeypatch.setattr(CpuBackend, "cache_size", lambda _: 2**20)


@pytest.fixture
def bench(accelbench, _accel_case, scripted_device):
    """As under `--accel-roofline`."""
    _accel_case.plan = FULL.without(Stage.LATENCY, Stage.PROFILE, Stage.SPEEDUP)
    return accelbench


def taking(seconds, fn):
    return lambda *args: spend(seconds) or fn(*args)


def placing(measured):
    return measured.share_of_peak and round(measured.share_of_peak, 2), measured.bound, measured.flags


@pytest.mark.parametrize(
    ("fn", "seconds", "shapes", "expected"),
    [
        pytest.param(torch.mm, 2 * 256**3 / 50e9, [(256, 256)] * 2, (0.5, "compute", ()), id="matmul"),
        pytest.param(torch.neg, 2**23 / 8e9, [2**20], (0.8, "memory", ()), id="elementwise"),
        pytest.param(torch.mm, 2**22 / 5e9, [(1024, 1024), (1024, 1)], (0.5, "memory", ()), id="matvec"),
        pytest.param(torch.sum, 2**23 / 13e9, [2**21], (1.3, "memory", ()), id="only_reads"),
        pytest.param(torch.neg, 2**17 / 30e9, [2**14], (None, "memory", ("in cache",)), id="cached"),
        pytest.param(torch.neg, 2**21 / 20e9, [2**18], (None, "memory", ("in cache",)), id="partly_cached"),
        pytest.param(torch.fft.fft, 1e-3, [64], (None, None, ()), id="uncounted"),
    ],
)
def test_a_case_gets_its_share_of_the_limit_that_binds_it(bench, fn, seconds, shapes, expected):
    assert placing(bench(taking(seconds, fn), *map(torch.ones, shapes))) == expected


def test_overstated_flops_get_no_share(bench):
    assert placing(bench.using(flops=3e8)(taking(1e-3, torch.neg), torch.ones(4))) == (None, "compute", ("over peak",))


@pytest.mark.accel(precision="amp_bf16")
def test_the_peak_is_that_of_the_products_dtype(bench):
    measured = bench(taking(1e-3, torch.mm), torch.ones(32, 32), torch.ones(32, 32))
    assert measured.peak_tflops == pytest.approx(0.4)


def test_the_flag_shows_and_saves_the_share_or_says_what_is_missing(run, sample, scripted_device):
    ran = run(sample("rooflines"), "--accel-roofline", "--benchmark-timer=scripted.clock").passes(2)
    saved = ran.figures("test_add")
    assert (round(saved["share_of_peak"], 2), saved["bound"], saved["flags"]) == (0.8, "memory", [])
    assert "80% memory" in ran.output
    assert "declare using(flops=)" in ran.prose


def floats_moved(bench, fn, *args):
    return bench(taking(1e-3, fn), *args).bytes // 4


@pytest.mark.parametrize(
    ("fn", "make_args", "floats"),
    [
        pytest.param(
            lambda f, x: f(x).relu(), lambda: (torch.nn.Linear(8, 16), torch.ones(2, 8)), 16 + 144 + 32, id="layer"
        ),
        pytest.param(torch.Tensor.copy_, lambda: (torch.ones(64), torch.ones(64)), 128, id="copy"),
        pytest.param(torch.add, lambda: [torch.ones(64)] * 2, 128, id="one_tensor_twice"),
        pytest.param(F.embedding, lambda: (torch.arange(4), torch.ones(1000, 8)), 8 + 32 + 32, id="rows"),
        pytest.param(F.embedding_bag, lambda: (torch.arange(4)[None], torch.ones(1000, 8)), 8 + 32 + 8, id="bags"),
        pytest.param(lambda x: x[:10] * 2, lambda: [torch.ones(1000)], 20, id="slice"),
        pytest.param(torch.neg, lambda: [torch.ones(8).expand(4, 8)], 8 + 32, id="expanded"),
        pytest.param(lambda x: x @ TABLE[:10].T, lambda: [torch.ones(2, 8)], 16 + 80 + 20, id="global"),
    ],
)
def test_the_bytes_are_what_must_be_read_and_written(bench, fn, make_args, floats):
    assert floats_moved(bench, fn, *make_args()) == floats


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, at, new: cache.index_copy_(1, at, new),
        lambda cache, at, new: cache.__setitem__((slice(None), at), new),
        lambda cache, at, new: cache.scatter_(1, at.expand(8, 1), new),
    ],
)
def test_a_write_into_a_cache_counts_only_its_place(bench, write):
    assert floats_moved(bench, write, torch.zeros(8, 1000), torch.arange(1), torch.ones(8, 1)) == 8 + 2 + 8


@pytest.mark.fwd_bwd
def test_gradients_count_with_the_upstream_one(bench):
    assert floats_moved(bench, torch.sin, torch.ones(64)) == 4 * 64


@pytest.mark.bwd
@pytest.mark.benchmark(timer=time.perf_counter)  # Backward spends no scripted time.
def test_backward_alone_leaves_out_the_output(bench):
    assert floats_moved(bench, lambda x: x.exp().sin(), torch.ones(64)) == 3 * 64


@pytest.mark.fwd_bwd
def test_an_optimizers_state_counts(bench):
    layer = torch.nn.Linear(8, 8, bias=False)
    step = bench.using(optimizer=lambda each: torch.optim.SGD(each, lr=0.1, momentum=0.9))
    assert floats_moved(step, lambda layer, x: layer(x), layer, torch.ones(1, 8)) == 3 * 64 + 4 * 8


@pytest.mark.filterwarnings("ignore")
def test_packed_weights_have_no_known_size(bench):
    layer = torch.ao.nn.quantized.dynamic.Linear(8, 8)
    measured = bench.using(flops=128)(taking(1e-3, layer), torch.ones(1, 8))
    assert (measured.bytes, measured.bound) == (None, None)


def test_declared_bytes_are_used(bench):
    assert floats_moved(bench.using(bytes=400), torch.sin, torch.ones(64)) == 100


def test_the_real_peaks_are_measured_only_when_asked_for(run, sample, monkeypatch):
    monkeypatch.setattr(roofline, "_peaks", {})
    monkeypatch.setattr(roofline, "_SIDES", (64,))
    monkeypatch.setattr(roofline, "_MOST_COPY", 2**20)
    source = sample("declared_product")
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

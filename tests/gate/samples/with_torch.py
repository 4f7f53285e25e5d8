import types

import lib
import pytest
import scripted
import torch

IS_HEAD = False
pytestmark = pytest.mark.benchmark(timer=scripted.clock)
compiled = pytest.mark.accel(compile="costs_by_the_node")


@torch._dynamo.register_backend
def costs_by_the_node(graph, inputs):
    return lambda *args: scripted.spend(len(graph.graph.nodes) / 50) or graph(*args)


def test_memory(accelbench):
    accelbench(lambda x: scripted.spend(0.1) or (x.cos().cos() if IS_HEAD else x.cos()), torch.ones(2**18))


def test_compare(accelbench):
    def costing(seconds):
        return lambda x: scripted.spend(seconds) or x.sin()

    accelbench.compare({"a": costing(0.1), "b": costing(0.2 if IS_HEAD else 0.1)}, torch.ones(2))


def test_fresh_memory(accelbench):
    seen = set()

    def call(layer, x):
        scripted.spend(0.1)
        seen.add((layer.weight.data_ptr(), x.data_ptr()))

    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    accelbench(call, layer, x)
    assert min(len(set(each)) for each in zip(*seen, strict=True)) > 2


@compiled
def test_compiled_same(accelbench):
    accelbench(torch.nn.Linear(2, 2), torch.ones(2))


@compiled
def test_compiled_slower(accelbench):
    accelbench(lambda x: x.sin().cos_() if IS_HEAD else x.sin(), torch.ones(2))


@compiled
def test_graph_break(accelbench):
    def fn(x):
        x = x.sin()
        if IS_HEAD:
            torch._dynamo.graph_break()
        return x.cos_()

    accelbench(fn, torch.ones(2))


def test_timed(accelbench):
    accelbench(scripted.spend, 0.1)
    accelbench.track("accuracy", lib.ACCURACY, better="higher")


def test_untimed(accelbench):
    accelbench.track("size", lib.SIZE, better="lower", unit="MiB")


@pytest.mark.accel(latency=True)
@pytest.mark.accel_budget(p99="2ms")
def test_latency(accelbench):
    accelbench(scripted.spend, 1e-3)
    accelbench.track("accuracy", 0.5, better="higher")


@pytest.mark.parametrize(
    "cache", [pytest.param(each, marks=pytest.mark.accel(compile_cache=each)) for each in ("cold", "warm")]
)
def test_compile_time(accelbench, monkeypatch, cache):
    def backend(graph, inputs):
        scripted.spend(lib.COMPILING)
        return lambda *args: scripted.spend(0.1) or graph(*args)

    monkeypatch.setattr(
        "pytest_accelbench.measure.compile.warmup.time", types.SimpleNamespace(perf_counter=scripted.clock)
    )
    accelbench(torch.compile(lambda x: x + 1, backend=backend), torch.ones(1))

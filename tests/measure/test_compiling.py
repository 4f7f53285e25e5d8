"""Compile modes and options, and compile time from cold caches."""

import types

import pytest
import torch

from pytest_accelbench.errors import BadValue
from pytest_accelbench.measure.compile import cold, warmup
from pytest_accelbench.measure.compile.compiler import Compiler

pytestmark = pytest.mark.versions


@pytest.fixture
def ran(run_once, sample):
    return run_once(sample("compile_options"))


def test_a_mode_is_a_value_of_the_axis_and_reaches_inductor(ran):
    ran.passed("test_modes[cpu-fwd-fp32-max-autotune]").passed("test_modes[cpu-fwd-fp32-reduce-overhead]")
    saved = ran.figures("test_modes[cpu-fwd-fp32-max-autotune]::b")
    assert (saved["compile"], saved["compile_options"]) == ("max-autotune", {"options": {"epilogue_fusion": False}})


def test_options_reach_torch_compile(ran):
    ran.fails("test_broken", "graph_break")


def test_options_are_saved_for_compiled_cases_alone(ran):
    assert ran.figures("test_whole[cpu-fwd-fp32-aot_eager]")["compile_options"] == {"fullgraph": True}
    assert "compile_options" not in ran.figures("test_whole[cpu-fwd-fp32-eager]")


def test_a_cold_compile_that_a_remote_cache_serves_has_no_time(ran):
    ran.fails("test_served_from_a_cache", "compile_time is not known")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("eager", {"backend": "eager"}, "The backend is chosen by compile="),
        ("eager", {"fullgraph": "no"}, "choose from True, False"),
        ("max-autotune", {"mode": "default"}, "leave one out"),
        ("inductor", {"options": {"epilog_fusion": 1}}, "nearest are epilogue_fusion"),
    ],
)
def test_a_bad_option_is_refused_with_the_choices(name, options, message):
    with pytest.raises(BadValue, match=message):
        Compiler(name, options).check()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ("compile_options={'full_graph': True}", "'full_graph' is not valid; choose from fullgraph, dynamic"),
        ("compile_options='fullgraph'", "takes a dict"),
        ("compile='default', compile_options={'mode': 'fast'}", "choose from default, reduce-overhead"),
        ("compile='max-autotun'", "choose from eager, default, reduce-overhead, max-autotune"),
        ("compile_cache='hot'", "choose from warm, cold"),
    ],
)
def test_a_bad_marker_stops_the_run(run, keywords, message):
    run(f"@pytest.mark.accel({keywords})\ndef test_it(accelbench): pass").refuses(message)


def test_only_some_modes_record_cuda_graphs():
    names = "inductor", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "aot_eager"
    assert [Compiler(name).records_cuda_graphs for name in names] == [False, True, True, False, False]


@pytest.mark.slow
def test_a_cache_hit_is_flagged_and_cold_neither_reads_nor_writes_the_users_cache(run, sample, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("pytest_accelbench.execution.context.start_compiler", lambda *_: None)
    ran = run(sample("compile_caches")).passes(5)
    saved = [ran.figures(name).get("compile_cache") for name in ("test_again", "test_cold", "test_budget")]
    assert saved == [None, "cold", "cold"]
    assert ran.figures("test_again")["compile_time"] is not None


def test_starting_the_compiler_is_in_no_count_and_never_calls_the_users_backend(run, sample):
    cold._compile_something.cache_clear()
    run(sample("counting_backend"), "--accel-compile-cache=cold").passes(1)
    assert cold._compile_something.cache_info().misses == 1


@pytest.mark.xla
def test_xla_skips_inductors_modes_and_has_a_speedup_and_a_roofline(run, sample):
    ran = run(sample("xla_extras"), "--accel=xla", "--accel-speedup", "--accel-roofline", fresh=True)
    assert list(ran.outcomes().values()) == ["passed", "skipped"], ran.output


@pytest.mark.accel(compile_cache="cold")
def test_the_tests_own_first_cold_compile_leaves_out_the_start_up(accelbench, monkeypatch):
    compiles = []

    def starts_slowly(graph, inputs):
        compiles.append(2 if compiles else 100)
        return graph

    monkeypatch.setattr(cold, "_started", set())
    monkeypatch.setattr(warmup, "time", types.SimpleNamespace(perf_counter=lambda: sum(compiles)))
    measured = accelbench(torch.compile(lambda x: x.sin(), backend=starts_slowly), torch.ones(2))
    assert (measured.compile_time, measured.counts.graphs) == (2, 1)

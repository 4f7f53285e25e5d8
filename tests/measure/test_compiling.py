"""Compile modes and options, and compile time from cold caches."""

import pytest
import torch

from pytest_accelbench.measure.compile.compiler import Compiler

# Inductor's wrapper with nothing behind it, so that a test sees what Inductor would be told, and need not wait for it.
TOLD = """
    @pytest.fixture
    def told(monkeypatch):
        seen = []
        def compile_fx(graph, inputs, config_patches=None, **_):
            seen.append(config_patches or {})
            return graph.forward
        monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
        return seen
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()
"""


def test_a_mode_is_a_value_of_the_axis_and_reaches_inductor(run):
    ran = run(
        TOLD
        + """
    @pytest.mark.accel(compile=["Max_Autotune", "reduce-overhead"], compile_options={"options": {"epilogue_fusion": False}})
    def test_it(accelbench, told):
        accelbench.compare({"a": broken, "b": broken}, torch.ones(4))
        assert len(told) == 4
        for settings in told:
            assert settings["triton.cudagraphs"] and settings["epilogue_fusion"] is False
            assert settings.get("max_autotune", False) == (accelbench.case.compile == "max-autotune")
    """
    ).passes(2)
    saved = ran.figures("test_it[cpu-fwd-fp32-max-autotune]::b")
    assert (saved["compile"], saved["compile_options"]) == ("max-autotune", {"options": {"epilogue_fusion": False}})


def test_options_reach_torch_compile_and_are_saved_for_compiled_cases_alone(run):
    ran = run(
        TOLD
        + """
    pytestmark = pytest.mark.accel(compile="aot_eager", compile_options={"fullgraph": True})
    @pytest.mark.accel(compile=["eager", "aot_eager"])
    def test_whole(accelbench): accelbench(lambda x: x.sin(), torch.ones(4))
    def test_broken(accelbench): accelbench(broken, torch.ones(4))
    """
    )
    ran.fails("test_broken", "graph_break")
    assert ran.figures("test_whole[cpu-fwd-fp32-aot_eager]")["compile_options"] == {"fullgraph": True}
    assert "compile_options" not in ran.figures("test_whole[cpu-fwd-fp32-eager]")


@pytest.mark.parametrize(
    ("keywords", "phrases"),
    [
        ("compile_options={'full_graph': True}", ["'full_graph' is not valid; choose from fullgraph, dynamic"]),
        ("compile_options={'backend': 'eager'}", ["The backend is chosen by compile="]),
        ("compile_options={'fullgraph': 'no'}", ["choose from True, False"]),
        ("compile_options='fullgraph'", ["takes a dict"]),
        ("compile='default', compile_options={'mode': 'fast'}", ["choose from default, reduce-overhead"]),
        ("compile='max-autotune', compile_options={'mode': 'default'}", ["leave one out"]),
        ("compile='default', compile_options={'options': {'epilog_fusion': 1}}", ["nearest are epilogue_fusion"]),
        ("compile='max-autotun'", ["choose from eager, default, reduce-overhead, max-autotune"]),
        ("compile_cache='hot'", ["choose from warm, cold"]),
    ],
)
def test_a_bad_value_is_refused_with_the_choices(run, keywords, phrases):
    run(f"@pytest.mark.accel({keywords})\ndef test_it(accelbench): pass").refuses(*phrases)


def test_only_some_modes_record_cuda_graphs():
    names = "inductor", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "aot_eager"
    assert [Compiler(name).records_cuda_graphs for name in names] == [False, True, True, False, False]


@pytest.mark.slow
def test_a_cache_hit_is_flagged_and_cold_neither_reads_nor_writes_the_users_cache(run, monkeypatch, tmp_path):
    """A lone product needs no C++ kernel, so Inductor compiles it in a moment, and caches it like any graph."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("pytest_accelbench.execution.context.start_compiler", lambda *_: None)
    ran = run(
        """
        import os, pathlib
        pytestmark = pytest.mark.accel(compile="inductor")
        CACHE = os.environ["TORCHINDUCTOR_CACHE_DIR"]
        def files(): return sorted(path for path in pathlib.Path(CACHE).rglob("*") if path.is_file())
        def product(x): return x @ x
        def go(accelbench):
            before, flags = files(), accelbench(product, torch.ones(32, 32)).flags
            assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == CACHE
            return "compile cached" in flags, files() != before
        def test_first(accelbench): assert go(accelbench) == (False, True)
        def test_again(accelbench): assert go(accelbench) == (True, False)
        @pytest.mark.accel(compile_cache="cold")
        def test_cold(accelbench): assert go(accelbench) == (False, False)
        @pytest.mark.accel_budget(compile_time="1h")
        def test_budget(accelbench): assert go(accelbench) == (False, False)
        def test_still_cached(accelbench): assert go(accelbench)[0]
        """
    ).passes(5)
    saved = [ran.figures(name).get("compile_cache") for name in ("test_again", "test_cold", "test_budget")]
    assert saved == [None, "cold", "cold"]
    assert ran.figures("test_again")["compile_time"] is not None


def test_starting_the_compiler_is_in_no_count_and_never_calls_the_users_backend(run):
    from pytest_accelbench.measure.compile import cold

    cold._compile_something.cache_clear()
    run(
        """
        calls = []
        torch._dynamo.register_backend(lambda graph, inputs: calls.append(1) or graph.forward, name="counts_calls")
        @pytest.mark.accel(compile="counts_calls")
        def test_it(accel_metrics, accelbench):
            assert accelbench(lambda x: x.sin(), torch.ones(4)).counts.graphs == len(calls) == 1
            accel_metrics.assert_compiles(equals=1)
        """,
        "--accel-compile-cache=cold",
    ).passes(1)
    assert cold._compile_something.cache_info().misses == 1


def test_a_cold_compile_that_is_served_from_a_cache_anyway_has_no_time(run):
    """As by a remote one."""
    ran = run(
        """
        def served(graph, inputs):
            torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] += 1
            return graph.forward
        @pytest.mark.accel_budget(compile_time="1h")
        def test_it(accelbench): accelbench(torch.compile(lambda x: x.sin(), backend=served), torch.ones(4))
        """
    )
    ran.fails("test_it", "compile_time is not known")


def test_threads_are_an_axis_and_in_every_row(run):
    source = """
        def go(accelbench): return accelbench(lambda: spend(1e-3) or torch.get_num_threads())
        @pytest.mark.accel(threads=[1, 3])
        def test_named(accelbench, request):
            measured = go(accelbench)
            assert request.node.name.endswith(f"-t{measured.output}]")
            assert measured.output == measured.threads == accelbench.case.threads
            assert torch.compiler.config.cache_key_tag.endswith(f"threads-{measured.threads}")
        def test_plain(accelbench): go(accelbench)
    """
    before = torch.get_num_threads()
    ran = run(source, "--benchmark-timer=scripted.clock").passes(3)
    assert {name: ran.figures(name)["threads"] for name in ran.rows} == {
        "test_named[cpu-fwd-fp32-eager-t1]": 1,
        "test_named[cpu-fwd-fp32-eager-t3]": 3,
        "test_plain[cpu-fwd-fp32-eager]": before,
    }
    narrowed = run(source, "--benchmark-timer=scripted.clock", "--accel-threads=3").passes(2)
    assert list(narrowed.rows) == ["test_named[cpu-fwd-fp32-eager-t3]", "test_plain[cpu-fwd-fp32-eager-t3]"]
    assert "torch used 3 threads" in narrowed.output
    assert torch.get_num_threads() == before
    run(source, "--accel-threads=0").refuses("0' is not a number of threads; choose from 1 to")


@pytest.mark.xla
def test_xla_skips_inductors_modes_and_has_a_speedup_and_a_roofline(run):
    source = """
        @pytest.mark.accel(compile=["default", "max-autotune"], precision="fp32")
        def test_it(accelbench):
            measured = accelbench(lambda table, ids: table[ids] @ table[:64].T, torch.ones(512, 64), torch.arange(8))
            assert measured.speedup > 0 and measured.bound
            assert measured.bytes == 4 * (8 * 64 + 64 * 64 + 8 * 64) + 8 * 8
    """
    ran = run(source, "--accel=xla", "--accel-speedup", "--accel-roofline", fresh=True)
    assert list(ran.outcomes().values()) == ["passed", "skipped"], ran.output

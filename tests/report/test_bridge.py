"""pytest-benchmark's flags keep their meaning."""

SOURCE = """
    import os
    calls = []
    @pytest.mark.benchmark(group="mine", min_rounds=9, max_time=0, timer=scripted.clock)
    @pytest.mark.parametrize("n", [3])
    def test_ours(accelbench, benchmark, n):
        benchmark.extra_info["note"] = "kept"
        measured = accelbench(lambda x: calls.append(1) or spend(float(os.environ.get("COST", 0.001))), torch.ones(2, n))
        print("calls:", len(calls), measured.median)
    def test_other(): pass
"""


def test_a_row_has_our_figures_and_the_markers_settings(run):
    ran = run(SOURCE, "--benchmark-only", "--benchmark-group-by=param:mode", "-W", "error::pytest.PytestWarning")
    assert list(ran.outcomes().values()) == ["passed", "skipped"]
    (row,) = ran.rows.values()
    assert (row["group"], row["stats"]["rounds"], row["extra_info"]["note"]) == ("mine", 9, "kept")
    assert row["params"] == {"device": "cpu", "mode": "fwd", "precision": "fp32", "compile": "eager", "n": 3}
    figures = ran.figures("test_ours")
    expected = {"schema": 1, "timer": "wall", "inputs": "float32[2, 3]", "median": row["stats"]["median"]}
    assert figures.items() >= expected.items()
    assert figures["device_name"]
    assert "benchmark 'mode=fwd'" in ran.output


def test_skip_and_disable(run):
    assert list(run(SOURCE, "--benchmark-skip").outcomes().values()) == ["skipped", "passed"]
    ran = run(SOURCE, "--benchmark-disable", "-s").passes(2)
    assert "calls: 1 None" in ran.output
    assert not ran.rows


def test_save_and_compare(run, monkeypatch):
    compare = "--benchmark-compare", "--benchmark-compare-fail=median:5%"
    run(SOURCE, "--benchmark-save=before").passes(2)
    assert "(0001_before)" in run(SOURCE, *compare).passes(2).output
    monkeypatch.setenv("COST", "0.002")
    ran = run(SOURCE, *compare, fresh=True)
    assert ran.status == 1
    assert "Performance has regressed" in ran.output


def test_ctrl_c_keeps_what_was_finished(run):
    ran = run("""
        def stop(): raise KeyboardInterrupt
        def test_a(accelbench): accelbench(int)
        @pytest.mark.bwd
        def test_b(accelbench): accelbench(stop)
    """)
    import torch._functorch.config

    assert (ran.status, list(ran.rows)) == (2, ["test_a[cpu-fwd-fp32-eager]"])
    assert torch._functorch.config.donated_buffer


def test_a_failed_teardown_stores_nothing(run):
    ran = run("""
        @pytest.fixture
        def check():
            yield
            raise ValueError("the result was wrong")
        def test_a(accelbench, check): accelbench(int)
    """)
    assert not ran.fails("test_a", "the result was wrong").rows

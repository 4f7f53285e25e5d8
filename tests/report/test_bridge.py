"""pytest-benchmark's flags keep their meaning."""

import pytest


@pytest.mark.versions
def test_a_row_has_our_figures_and_the_markers_settings(run, sample):
    ran = run(
        sample("marked"), "--benchmark-only", "--benchmark-group-by=param:mode", "-W", "error::pytest.PytestWarning"
    )
    assert list(ran.outcomes().values()) == ["passed", "skipped"]
    (row,) = ran.rows.values()
    assert (row["group"], row["stats"]["rounds"], row["extra_info"]["note"]) == ("mine", 9, "kept")
    assert row["params"] == {"device": "cpu", "mode": "fwd", "precision": "fp32", "compile": "eager", "n": 3}
    figures = ran.figures("test_ours")
    expected = {"schema": 1, "timer": "wall", "inputs": "float32[2, 3]", "median": row["stats"]["median"]}
    assert figures.items() >= expected.items()
    assert figures["device_name"]
    assert "benchmark 'mode=fwd'" in ran.output


def test_skip_and_disable(run, sample):
    assert list(run(sample("marked"), "--benchmark-skip").outcomes().values()) == ["skipped", "passed"]
    ran = run(sample("marked"), "--benchmark-disable", "-s").passes(2)
    assert "calls: 1 None" in ran.output
    assert not ran.rows


def test_save_and_compare(run, monkeypatch, sample):
    compare = "--benchmark-compare", "--benchmark-compare-fail=median:5%"
    run(sample("marked"), "--benchmark-save=before").passes(2)
    assert "(0001_before)" in run(sample("marked"), *compare).passes(2).output
    monkeypatch.setenv("COST", "0.002")
    ran = run(sample("marked"), *compare, fresh=True)
    assert ran.status == 1
    assert "Performance has regressed" in ran.output


def test_ctrl_c_keeps_what_was_finished(run, sample):
    ran = run(sample("interrupted"))
    import torch._functorch.config

    assert (ran.status, list(ran.rows)) == (2, ["test_a[cpu-fwd-fp32-eager]"])
    assert torch._functorch.config.donated_buffer


def test_a_failed_teardown_stores_nothing(run, sample):
    ran = run(sample("failed_teardown"))
    assert not ran.fails("test_a", "the result was wrong").rows

"""A case's precision overrides the autocast and matmul flags that the test has set, or the row records them."""

import pytest
import torch

pytestmark = pytest.mark.versions


@pytest.mark.accel(precision=["fp32", "keep"])
def test_only_keep_runs_under_the_tests_own_autocast(accelbench, precision):
    with torch.autocast("cpu", torch.bfloat16):
        dtype = accelbench(torch.mm, torch.eye(2), torch.eye(2)).output.dtype
        assert torch.is_autocast_enabled("cpu")
    assert dtype == (torch.float32 if precision.name == "fp32" else torch.bfloat16)


@pytest.mark.accel(precision="amp", grad=True)
def test_amp_casts_the_weights_in_every_call_even_inside_an_outer_autocast(accelbench, precision):
    with precision:
        measured = accelbench(torch.nn.Linear(64, 64, bias=False), torch.ones(1, 64, dtype=torch.bfloat16))
    assert measured.output.dtype == torch.bfloat16
    assert measured.peak_memory >= 64 * 64 * 2


def test_a_row_records_the_settings_that_its_precision_did_not_override(run, sample):
    ran = run(sample("ambient_precision")).passes(5)
    recorded = {
        name: {key: value for key, value in ran.figures(name).items() if key in ("autocast", "matmul_flags")}
        for name in ran.rows
    }
    assert recorded.pop("test_autocast[cpu-fwd-keep-eager]") == {"autocast": "bfloat16"}
    assert recorded.pop("test_flags[cpu-fwd-keep-eager]")["matmul_flags"]["float32_matmul_precision"] == "medium"
    assert list(recorded.values()) == [{}] * 3

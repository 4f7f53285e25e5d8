"""A compiled call against its own eager run."""

import json
from dataclasses import replace

import pytest
import torch

from pytest_accelbench.measure.plan import FULL, Stage


@pytest.fixture
def ran(run_once, sample):
    flags = "--accel-speedup", "--benchmark-timer=scripted.clock", "--benchmark-min-rounds=41", "--accel-report=r.json"
    return run_once(sample("drifting_speedups"), *flags).passes(5)


def test_drift_in_the_machines_speed_cancels(ran):
    assert ran.figures("test_alone[cpu-fwd-fp32-faster]")["speedup"] == pytest.approx(3)


def test_an_eager_case_has_no_speedup(ran):
    assert ran.figures("test_alone[cpu-fwd-fp32-eager]")["speedup"] is None


def test_a_compared_implementation_has_both_speedups(ran):
    quick = ran.figures("test_compared[cpu-fwd-fp32-faster]::my::quick")
    assert (quick["speedup"], quick["eager_speedup"]) == pytest.approx((2, 3))


def test_the_reports_sum_the_speedups_up(ran):
    summaries = json.loads((ran.folder / "r.json").read_text())["speedups"]
    assert [
        (it["implementation"], it["over"], it["compile"], it["cases"], it["geometric_mean"]) for it in summaries
    ] == [
        (None, "eager", "faster", 4, pytest.approx(3)),
        ("my::quick", "slow", "eager", 1, pytest.approx(2)),
        ("my::quick", "slow", "faster", 1, pytest.approx(2)),
    ]
    assert "faster over eager (cpu, fwd): 3.00x" in ran.output


@pytest.fixture
def with_speedup(accelbench, _accel_case):
    """As under `--accel-speedup --accel-verify`."""
    _accel_case.plan = FULL.without(Stage.LATENCY, Stage.PROFILE, Stage.ROOFLINE)
    _accel_case.options = replace(_accel_case.options, verify=True)
    return accelbench


@pytest.mark.accel(compile="aot_eager")
def test_the_eager_run_leaves_the_arguments_as_they_were(with_speedup):
    def decode(query, cache):
        cache.append(query * 2)
        return torch.stack(cache).sum(0)

    cache = [torch.ones(4)]
    assert with_speedup.using(reference=decode)(decode, torch.ones(4), cache).speedup > 0
    assert len(cache) == 1


@pytest.mark.accel(compile="aot_eager", mode=["bwd", "fwd_bwd"])
def test_the_eager_run_leaves_the_model_untrained(with_speedup):
    model = torch.nn.Linear(4, 4)
    before = model.weight.clone()
    step = with_speedup.using(optimizer=lambda each: torch.optim.SGD(each, lr=0.1))
    assert step(model, torch.ones(2, 4)).speedup > 0
    assert torch.equal(model.weight, before)
    assert model.weight.grad is None

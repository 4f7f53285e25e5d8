"""A plan decides which stages a case goes through, and a sampler which samples it takes."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from pytest_accelbench import AccelError
from pytest_accelbench.call.mode import Mode
from pytest_accelbench.call.precision import Precision
from pytest_accelbench.execution.context import CaseContext
from pytest_accelbench.measure.compile.compiler import Compiler
from pytest_accelbench.measure.config import MeasureConfig
from pytest_accelbench.measure.pipeline import Pipeline
from pytest_accelbench.measure.plan import FULL, UNMEASURED, Plan, Stage
from pytest_accelbench.measure.timing.sampling import CallInfo, Coordination, SamplingConfig, Timing
from pytest_accelbench.options import Options
from pytest_accelbench.results import Counts, Measurement
from pytest_accelbench.verify.reference import host

OPTIONAL = {Stage.LATENCY, Stage.PROFILE, Stage.SPEEDUP, Stage.ROOFLINE}
USUAL = FULL.without(*OPTIONAL)


def two_seconds(targets, sampling, coordination):
    return [Timing([2.0] * 3, 1) for _ in targets]


def never(targets, sampling, coordination):
    pytest.fail("the plan has no samples")


def measure(fn, plan, sampler=two_seconds, **options):
    backend = host()
    mode, coordination = Mode("fwd", backend, Precision("fp32", backend)), Coordination(sampler=sampler)
    config = MeasureConfig(mode, Compiler("eager"), "wall", SamplingConfig(), coordination)
    return Pipeline(config, plan, **options).run({"": fn}, ((torch.ones(4),), {}))[""]


@pytest.fixture
def case(_accel_case):
    return _accel_case


def test_a_case_leaves_out_what_nothing_asks_for(case):
    assert case.plan == USUAL


@pytest.mark.accel(latency=True)
def test_a_marker_asks_for_its_stage(case):
    assert case.plan.stages - USUAL.stages == {Stage.LATENCY}


@pytest.mark.parametrize(
    ("flag", "stage"),
    [({"speedup": True}, Stage.SPEEDUP), ({"roofline": True}, Stage.ROOFLINE), ({"profile": "out"}, Stage.PROFILE)],
)
def test_a_flag_asks_for_its_stage_only_if_the_run_allows_it(case, flag, stage):
    assert CaseContext(case.spec, Options(**flag), None).plan.stages - USUAL.stages == {stage}
    assert CaseContext(case.spec, Options(**flag), None, UNMEASURED).plan == UNMEASURED


def test_narrowing_a_plan_keeps_what_an_earlier_run_found():
    earlier = {"": CallInfo("", {})}
    plan = replace(FULL, earlier=earlier).without(Stage.CHECK).within(UNMEASURED)
    assert plan == Plan(frozenset({Stage.BUDGET}), earlier)


def test_the_sampler_gives_the_time():
    assert measure(torch.sin, USUAL).measurement.median == 2


def test_the_latency_stage_asks_the_sampler_for_single_calls():
    asked = []

    def sampler(targets, sampling, coordination):
        asked.append(sampling.singly)
        return two_seconds(targets, sampling, coordination)

    for plan in (USUAL, FULL.without(*OPTIONAL - {Stage.LATENCY})):
        measure(torch.sin, plan, sampler)
    assert asked == [False, True]


def test_an_unmeasured_call_is_made_once_and_has_no_figures():
    calls = []
    measurement = measure(lambda x: calls.append(1) or x + 1, UNMEASURED, never).measurement
    assert (len(calls), measurement.output.tolist()) == (1, [2] * 4)
    assert (measurement.median, measurement.peak_memory, measurement.counts.ops) == (None, None, None)


def test_an_unmeasured_call_is_still_checked():
    with pytest.raises(AccelError, match="disagrees with the reference"):
        measure(torch.sin, UNMEASURED, never, reference=torch.cos)


def test_a_plan_can_count_and_check_without_timing():
    measured = measure(torch.sin, USUAL.without(Stage.TIME), never, reference=torch.sin)
    assert (measured.measurement.median, measured.measurement.counts.ops) == (None, 1)
    assert measured.checked == ["the reference"]


def test_without_the_check_stage_the_reference_never_runs():
    measured = measure(torch.sin, USUAL.without(Stage.CHECK), reference=lambda x: pytest.fail("it ran"))
    assert (measured.checked, measured.measurement.median) == ([], 2)


def test_an_earlier_runs_figures_are_reused_with_this_runs_output_and_time():
    earlier = CallInfo("", {}, untimed=Measurement(peak_memory=123, counts=Counts(ops=45)))
    measurement = measure(torch.neg, replace(USUAL, earlier={"": earlier})).measurement
    assert (measurement.peak_memory, measurement.counts.ops, measurement.median) == (123, 45, 2)
    assert measurement.output.tolist() == [-1] * 4


def test_a_key_that_the_earlier_run_lacked_is_metered():
    earlier = CallInfo("", {}, untimed=Measurement(counts=Counts(ops=45)))
    assert measure(torch.neg, replace(USUAL, earlier={"other": earlier})).measurement.counts.ops == 1


def test_an_implementation_is_freed_without_the_cycle_collector():
    """It holds the placed weights, which the next case may need the room of."""
    seen = []

    def sampler(targets, sampling, coordination):
        seen.append(weakref.ref(targets[0]))
        return [Timing([targets[0].time(1)], 1)]

    gc.disable()
    try:
        measure(torch.sin, USUAL, sampler)
        assert seen[0]() is None
    finally:
        gc.enable()

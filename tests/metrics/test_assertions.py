"""Each assertion passes when it should, and fails for the right reason."""

import pytest
import torch
from nested import inner_tests

pytestmark = pytest.mark.versions


def fails(pattern):
    return pytest.raises(AssertionError, match=pattern)


def double(x):
    return x * 2


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


@pytest.fixture
def compiled():
    compiled = torch.compile(double, backend="eager")
    compiled(torch.ones(2))
    return compiled


def test_a_steady_call_has_no_compiles(accel_metrics, compiled):
    with accel_metrics.record() as steady:
        compiled(torch.ones(2))
    steady.assert_compiles(equals=0)


def test_a_recompile_fails_with_its_reason(accel_metrics, compiled):
    with accel_metrics.record() as seen:
        compiled(torch.ones(3))
    with fails(r"expected at most 0, got 1\n  Dynamo recompiled double \(test_assertions.py:\d+\): .*size mismatch"):
        seen.assert_compiles(at_most=0)


def test_compiles_are_counted_though_dynamos_counters_are_cleared(accel_metrics):
    compiled = torch.compile(double, backend="eager")
    for size in (2, 2, 3):
        compiled(torch.ones(size))
    torch._dynamo.utils.counters.clear()
    accel_metrics.assert_compiles(at_least=2, at_most=2)


def test_dynamo_giving_up_fails_any_bound(accel_metrics):
    compiled = torch.compile(double, backend="eager", dynamic=False)
    for size in range(2, 14):
        compiled(torch.ones(size))
    with fails("gave up and ran eager"):
        accel_metrics.assert_compiles(at_most=100)


def test_a_graph_break_fails_with_its_reason(accel_metrics):
    accel_metrics.assert_graph_breaks(equals=0)
    torch.compile(lambda x: (x + 1, print(end=""), x * 2), backend="eager")(torch.ones(2))
    with fails("graph breaks: expected exactly 0, got 1\n  .+"):
        accel_metrics.assert_graph_breaks(equals=0)


def test_a_branch_on_a_value_is_one_graph_break(accel_metrics):
    with accel_metrics.record() as branching:
        torch.compile(lambda x: x * 2 if x.sum() > 0 else x, backend="eager")(torch.ones(2))
    branching.assert_graph_breaks(equals=1)


@pytest.mark.accel(device="cpu")
def test_the_cpu_has_no_fallbacks_or_transfers(accel_metrics):
    accel_metrics.assert_no_fallbacks()
    accel_metrics.assert_transfers(to_device=0, to_host="0 MiB")


@pytest.mark.accel(device="cpu")
def test_the_cpu_never_passes_an_xla_counter(accel_metrics):
    with fails("cpu cannot report XLA counters"):
        accel_metrics.assert_counter("CachedCompile", at_most=0)


def test_an_assertion_without_a_bound_fails(accel_metrics):
    with accel_metrics.record() as seen:
        pass
    with fails("no bound to check"):
        seen.assert_compiles()
    with fails("no limit to check"):
        accel_metrics.assert_transfers()


def test_an_unknown_kind_of_collective_fails(accel_metrics):
    with fails("given allreduce; choose from all_reduce"):
        accel_metrics.assert_collectives(allreduce=0)


@pytest.fixture
def _group_is_gone_afterwards():
    yield
    assert not torch.distributed.is_initialized()


@pytest.mark.accel(device="cpu")
@pytest.mark.usefixtures("_group_is_gone_afterwards")
def test_collectives_are_counted_by_kind(accel_metrics, process_group):
    torch.distributed.all_reduce(torch.ones(2))
    accel_metrics.assert_collectives(all_reduce=1, all_gather=0)
    with fails("expected all_gather=1, got all_gather=0, all_reduce=1"):
        accel_metrics.assert_collectives(all_gather=1)


@pytest.mark.xla
@pytest.mark.parametrize("name", inner_tests(__file__, "xla_counters"))
def test_xla_counters(run_once, sample, name):
    run_once(sample("xla_counters"), "--accel=xla", "-o", "accel_counters=Mine", fresh=True).passed(name)


@pytest.mark.xla
@pytest.mark.parametrize("name", inner_tests(__file__, "xla_collectives"))
def test_xla_collectives(run_once, sample, name):
    run_once(sample("xla_collectives"), "--accel=xla", fresh=True).passed(name)

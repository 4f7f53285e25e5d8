"""State in a closure is not restored. If it changes the work from call to call, the case is flagged or fails."""

import functools
import itertools

import pytest
import scripted
import torch

from pytest_accelbench import AccelError

pytestmark = pytest.mark.benchmark(timer=scripted.clock)


def measure(accelbench, fn):
    """Measure `fn(x, n)`, where `n` counts the calls."""
    calls = itertools.count()

    def call(x):
        scripted.spend(0.001)
        return fn(x, next(calls))

    return accelbench(call, torch.ones(4))


def test_steady_work_gets_no_note(accelbench):
    assert measure(accelbench, lambda x, n: x.sin()).notes == ()


@pytest.mark.versions
@pytest.mark.fwd_bwd
def test_a_steady_backward_pass_gets_no_note(accelbench):
    assert measure(accelbench, lambda x, n: x.exp()).notes == ()


def test_work_that_keeps_growing_fails(accelbench):
    with pytest.raises(AccelError, match=r"(?s)keeps growing.*setup="):
        measure(accelbench, lambda x, n: x.repeat(n + 1).sin())


def test_work_may_grow_under_setup(accelbench):
    assert measure(accelbench.using(setup=lambda: None), lambda x, n: x.repeat(n + 1)).samples


@pytest.mark.versions
def test_work_that_vanishes_fails(accelbench):
    with pytest.raises(AccelError, match="vanished") as raised:
        measure(accelbench, lambda x, n: x.sin() if n < 6 else x)
    assert "lost sin((4,))" in str(raised.value)


def test_work_that_only_the_first_call_does_fails(accelbench):
    with pytest.raises(AccelError, match="later ones none"):
        measure(accelbench, lambda x, n: [] if n else [x.sin()])


def test_a_cached_result_fails(accelbench):
    cached = functools.cache(torch.sin)
    with pytest.raises(AccelError, match="has stored"):
        measure(accelbench, lambda x, n: cached(x))


def test_a_cached_result_fails_even_if_the_call_takes_no_tensors(accelbench):
    x, results = torch.ones(4), {}
    with pytest.raises(AccelError, match="has stored"):
        accelbench(lambda: results["sine"] if results else results.setdefault("sine", x.sin()))


def test_looking_up_a_tensor_that_the_test_made_is_timed_and_flagged(accelbench):
    table = {"x": torch.ones(4)}
    assert "idle" in accelbench(lambda: (scripted.spend(0.001), table["x"])).flags


def test_figures_that_differ_between_calls_are_unknown(accelbench):
    weight = torch.ones(4, 4)
    measured = measure(accelbench, lambda x, n: weight @ weight if n < 6 else weight @ weight @ weight)
    assert (measured.flops, measured.counts.ops, measured.peak_memory) == (None, None, None)
    assert measured.median == pytest.approx(0.001)


@pytest.mark.parametrize("phase", range(4))
def test_periodic_extra_work_passes(accelbench, phase):
    assert measure(accelbench, lambda x, n: x.sin() if n % 4 == phase else x).samples


@pytest.mark.parametrize("phase", range(4))
def test_work_that_grows_and_resets_periodically_passes(accelbench, phase):
    assert measure(accelbench, lambda x, n: x.repeat((n + phase) % 4 + 1)).samples


def test_a_kernel_that_torch_cannot_see_is_not_called_idle(accelbench):
    out = torch.zeros(4)
    memory = out.numpy()

    def kernel(x):
        scripted.spend(0.001)
        memory.fill(1)
        return out

    assert "idle" not in accelbench(kernel, torch.ones(4)).flags


@pytest.mark.versions
def test_an_operator_that_changes_is_flagged_and_named_in_the_row_and_the_output(run, sample):
    ran = run(sample("changing_operator"), "--benchmark-timer=scripted.clock").passes(1)
    assert ran.figures("test_changes")["notes"] == ["the work varies: a late call has cos((4,)) in place of sin((4,))"]
    assert "cos((4,)) in place of sin((4,))" in ran.prose

"""How close a result has to be, and what a failure says."""

import itertools
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from checking import fails, passes

from pytest_accelbench.verify.tolerance import Tolerance


def values():
    return torch.linspace(0.1, 1, 8)


def noisy(x):
    return F.dropout(x) + torch.randn_like(x) + random.random() + numpy.random.rand()


def test_a_failure_names_the_tensor_and_the_element(accelbench):
    fails(accelbench, r"output is .* at \[5\]", torch.sin, lambda x: x.sin() + torch.eye(8)[5] / 100, values())


def test_nan_fails(accelbench):
    fails(accelbench, "is nan", torch.sin, lambda x: x.sin() * torch.nan, values())


def test_nan_on_both_sides_fails(accelbench):
    fails(accelbench, "is nan", lambda x: x * torch.nan, lambda x: x * torch.nan, values())


def test_another_shape_fails(accelbench):
    fails(accelbench, r"has shape \[1, 8\], expected \[8\]", torch.sin, lambda x: x.sin()[None], values())


def test_having_nothing_to_compare_fails(accelbench):
    fails(accelbench, "nothing to compare", lambda x: None, lambda x: None, values())


def test_a_tight_atol_fails(accelbench):
    fails(accelbench, "allowed: 0.0001", torch.sin, lambda x: x.sin() + 1e-3, values(), rtol=0, atol=1e-4)


def test_a_loose_atol_passes(accelbench):
    assert not passes(accelbench, torch.sin, lambda x: x.sin() + 1e-3, values(), rtol=0, atol=1e-2)


def test_the_reference_may_work_in_place(accelbench):
    assert not passes(accelbench, torch.sin_, torch.sin, values())


def test_the_reference_need_not_run_in_float64(accelbench):
    assert not passes(accelbench, lambda x: x @ (2 * torch.eye(8)), lambda x: x * 2, values())


@pytest.mark.versions
@pytest.mark.accel(mode=["fwd", "fwd_bwd"])
def test_both_sides_draw_the_same_random_numbers(accelbench):
    assert not passes(accelbench, noisy, noisy, torch.randn(64))


@pytest.mark.versions
@pytest.mark.accel(compile="aot_eager")
def test_compiled_code_draws_the_references_random_numbers(accelbench):
    assert not passes(accelbench, F.dropout, lambda x: F.dropout(x), torch.randn(64))


@pytest.mark.versions
def test_other_random_numbers_in_float64_do_not_widen_the_allowance(accelbench):
    fails(accelbench, "The result disagrees", noisy, lambda x: noisy(x) + 0.01, torch.randn(64))


def test_a_failure_says_that_the_reference_is_random(accelbench):
    fails(accelbench, "the reference disagrees with itself", lambda x: F.dropout(x), torch.sin, values())


def test_a_reference_that_no_seed_controls_fails(accelbench):
    calls = itertools.count()
    fails(accelbench, "cannot judge anything", lambda x: x + next(calls), torch.clone, torch.randn(64))


@pytest.mark.versions
def test_verify_catches_a_wrong_compiler(run, sample):
    ran = run(sample("wrong_compiler"), "--accel-verify")
    ran.fails("test_compiled[cpu-fwd-fp32-off_by_one]", "disagrees with its eager run")
    ran.fails("test_sorted[cpu-fwd-fp32-sorts_its_input]", "other values, the result disagrees with its eager run")
    ran.fails("test_sorted[cpu-fwd-fp32-needs_a_sorted_input]", "which its eager run accepts, the call raises")
    assert "not on those near it" in ran.figures("test_sorted[cpu-fwd-fp32-is_off_at_one_point]")["notes"][0]
    assert ran.figures("test_compiled[cpu-fwd-fp32-aot_eager]")["checked"] == ["its eager run"]


def test_only_a_right_result_gets_a_row_which_names_the_reference(run, sample):
    ran = run(sample("against_a_reference")).fails("test_wrong", "disagrees with the reference")
    assert list(ran.rows) == ["test_right[cpu-fwd-fp32-eager]"]
    assert ran.figures("test_right")["checked"] == ["the reference"]


def test_small_elements_cannot_hide_under_a_large_ones_allowance():
    judge = torch.full((10_000,), 0.01, dtype=torch.float64)
    judge[0] = 3.007
    reference = judge.bfloat16()
    wrong = reference.clone()
    wrong[1:] *= 2
    assert Tolerance().violation(reference, reference, judge) is None
    assert "root mean square" in Tolerance().violation(wrong, reference, judge)


@pytest.mark.parametrize("actual", [torch.inf, 5.0])
def test_an_overflowing_reference_does_not_allow_everything(actual):
    reference, judge = torch.tensor([torch.inf, 1.0]), torch.tensor([1e39, 1.0], dtype=torch.float64)
    assert "at [1]" in Tolerance().violation(torch.tensor([torch.inf, actual]), reference, judge)


def test_float32_does_not_pass_for_a_kernel_that_rounds_as_tf32_does():
    a, b = torch.randn(2, 64, 256, generator=torch.Generator().manual_seed(0))
    reference, judge = a @ b.T, a.double() @ b.double().T
    assert Tolerance().violation((a[:, None] * b).cumsum(-1)[..., -1], reference, judge) is None
    assert Tolerance().violation(a.half().float() @ b.half().float().T, reference, judge)

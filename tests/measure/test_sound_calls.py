"""The stricter rules keep the figures of sound calls, and time what a memo would skip."""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

from pytest_accelbench import AccelError

bf16 = pytest.mark.accel(precision="bf16")


class Prompted(nn.Module):
    def __init__(self, to_ids):
        super().__init__()
        self.to_ids, self.mix, self.encoded = to_ids, nn.Linear(4, 4, bias=False), None

    def forward(self, x, prompt):
        if self.encoded is None:
            self.encoded = self.mix(torch.tensor(self.to_ids(prompt), dtype=x.dtype).reshape(1, 4))
        return x + self.encoded


@pytest.mark.parametrize(
    ("prompt", "to_ids"),
    [
        (torch.arange(4), torch.Tensor.tolist),
        (np.arange(4), list),
        ("abcd", lambda text: list(text.encode())),
        ([1, 2, 3, 4], list),
    ],
    ids=["tensor", "array", "text", "list"],
)
def test_a_result_remembered_from_an_input_outside_torch_is_computed_in_every_call(accelbench, prompt, to_ids):
    assert accelbench(Prompted(to_ids), torch.ones(2, 4), prompt).flops == 2 * 4 * 4


def test_a_table_of_constants_from_a_list_is_still_warm_up(accelbench):
    class Table(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.tensor([1.0, 2.0, 3.0, 4.0]).cos().sin()
            return x * self.table

    assert accelbench(Table(), torch.ones(4)).counts.ops == 1


def test_an_operand_that_beta_zero_leaves_unread_is_no_hidden_kernel(accelbench):
    def scores(q, k):
        return torch.baddbmm(torch.empty(2, 4, 4), q, k, beta=0)

    assert accelbench(scores, torch.ones(2, 4, 8), torch.ones(2, 8, 4)).flops == 2 * 2 * 4 * 4 * 8


def test_unpacking_a_sequence_is_no_hidden_kernel(accelbench):
    def unpacked(x, weight):
        packed = rnn.pack_padded_sequence(x @ weight, [2, 3], batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(packed)

    assert accelbench(unpacked, torch.ones(2, 3, 4), torch.ones(4, 4)).flops == 2 * 6 * 4 * 4


@bf16
def test_a_table_in_a_closure_may_stay_wide_if_the_result_is_cast_back(accelbench):
    angles = functools.cache(lambda: torch.rand(64, 8))
    measured = accelbench(lambda q: (q * angles().cos() + q * angles().sin()).to(q.dtype), torch.ones(64, 8))
    assert measured.output.dtype == torch.bfloat16


@bf16
def test_a_product_in_a_closure_may_not(accelbench):
    weight = torch.ones(8, 8)
    with pytest.raises(AccelError, match="of its work in float32"):
        accelbench(lambda x: x + (weight @ weight).to(x.dtype), torch.ones(8, 8))


@bf16
@pytest.mark.parametrize(
    ("fn", "dtype"), [(lambda x: (x == x).double().mean(), torch.int64), (lambda x: x.abs() + 1, torch.complex64)]
)
def test_no_precision_applies_to_what_comes_from_other_types(accelbench, fn, dtype):
    assert accelbench(fn, torch.ones(8, dtype=dtype)).median


def test_products_in_a_dtype_of_the_calls_own_are_flagged(accelbench):
    assert "own dtype" in accelbench(lambda x: x.bfloat16() @ x.bfloat16(), torch.ones(8, 8)).flags


def test_lazy_parameters_are_refused_in_words(accelbench):
    with pytest.raises(AccelError, match="LazyLinear has lazy parameters"):
        accelbench(nn.LazyLinear(4), torch.ones(2, 4))


def test_the_python_objects_of_many_small_tensors_leave_the_peak_known(accelbench):
    assert accelbench(lambda x: [x + 1 for _ in range(5000)], torch.ones(4)).peak_memory >= 5000 * 16


def test_a_causal_kernel_may_ignore_the_mask_that_its_reference_compares(accelbench):
    def reference(q, mask):
        return (q @ q.mT / 4).masked_fill(mask == 0, -1e9).softmax(-1) @ q

    def kernel(q, mask):
        return functional.scaled_dot_product_attention(q, q, q, is_causal=True)

    assert accelbench.using(reference=reference)(kernel, torch.randn(2, 8, 16), torch.ones(8, 8).tril()).median

"""The second check: a kernel that is right only once, or only by luck, fails, and a sound one passes."""

import functools

import numpy
import pytest
import torch
import torch.nn.functional as F
from checking import fails, operands, passes
from torch import nn

from pytest_accelbench import AccelError


def remembering(fn, key=lambda *args: None):
    answers = {}

    def remembered(*args):
        if key(*args) not in answers:
            answers[key(*args)] = fn(*args)
        return answers[key(*args)].clone()

    return remembered


def address(x, *_):
    return x.data_ptr()


class TestOtherValues:
    @pytest.mark.parametrize(
        ("fn", "make"),
        [
            pytest.param(torch.mm, operands, id="mm"),
            pytest.param(torch.sum, lambda: [torch.randn(8)], id="unchanged by rolling"),
            pytest.param(lambda x: F.normalize(x), lambda: [torch.randn(4, 8)], id="unchanged by scaling"),
            pytest.param(torch.linalg.cholesky, lambda: [torch.eye(4) + 0.1], id="refuses rolling"),
            pytest.param(lambda x: x * 2, lambda: [torch.arange(8)], id="integers"),
        ],
    )
    def test_an_answer_remembered_by_address_fails(self, accelbench, fn, make):
        fails(accelbench, "Called again", fn, remembering(fn, address), *make())

    def test_one_remembered_output_of_two_fails(self, accelbench):
        norm, x = remembering(F.normalize), torch.randn(4, 8)
        fails(accelbench, "Called again", lambda x: (x * 2, F.normalize(x)), lambda x: (x * 2, norm(x)), x)

    def test_a_remembered_operand_fails(self, accelbench):
        packed = remembering(torch.clone)
        fails(accelbench, "Called again", torch.mm, lambda a, b: a @ packed(b), *operands())

    def test_a_remembered_answer_fails_with_setup(self, accelbench):
        fails(accelbench, "Called again", torch.mm, remembering(torch.mm), setup=lambda: (operands(), {}))

    def test_a_kernel_may_rely_on_a_triangular_matrix(self, accelbench):
        a, b = operands()
        assert "relies on" in passes(accelbench, torch.mm, lambda a, b: a.tril() @ b, a.tril(), b)

    def test_a_kernel_may_rely_on_probabilities(self, accelbench):
        p = torch.rand(4, 8).softmax(1)
        assert "relies on" in passes(accelbench, lambda p: p / p.sum(1, keepdim=True), torch.clone, p)

    def test_a_function_may_refuse_other_values(self, accelbench):
        def fn(x):
            assert x.tolist() == [1, 2]
            return x * 2

        assert "given values alone" in passes(accelbench, fn, fn, torch.tensor([1.0, 2.0]))

    def test_a_function_may_have_a_narrow_domain(self, accelbench):
        assert not passes(accelbench, torch.acosh, torch.acosh, 1 + torch.rand(8))

    def test_the_reference_may_return_a_stored_result(self, accelbench):
        x = torch.randn(8)
        expected = x.sin()
        assert "given values alone" in passes(accelbench, lambda x: expected, torch.sin, x)

    @pytest.mark.versions
    @pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
    def test_read_only_memory_is_not_written(self, accelbench, tmp_path):
        numpy.save(tmp_path / "x.npy", numpy.ones(4, numpy.float32))
        x = torch.from_numpy(numpy.load(tmp_path / "x.npy", mmap_mode="r"))
        assert "given values alone" in passes(accelbench, torch.sin, torch.sin, x)

    def test_the_first_of_a_comparison_is_not_held_to_atol(self, accelbench):
        functions = {"rough": lambda x: (x + 1000) - 1000, "exact": torch.clone}
        assert list(accelbench.using(rtol=0, atol=1e-7).compare(functions, torch.rand(8))) == ["rough", "exact"]

    def test_the_inputs_are_put_back(self, accelbench):
        x = torch.randn(8)
        before = x.clone()
        assert accelbench.using(reference=torch.sin)(torch.sin, x).output.equal(before.sin())
        assert x.equal(before)


class TestRepeatedCall:
    def test_a_call_with_no_arguments_that_accumulates_fails(self, accelbench):
        total = torch.zeros(2)
        fails(accelbench, "Called again", lambda: torch.ones(2), lambda: total.add_(1))

    @pytest.mark.parametrize(
        "key",
        [address, lambda *_: None, lambda x, _: x.dtype == torch.float64 or x.data_ptr()],
        ids=["by address", "always", "in float64 too"],
    )
    def test_the_first_of_a_comparison_cannot_remember(self, accelbench, key):
        with pytest.raises(AccelError, match="Called again"):
            accelbench.compare({"remembered": remembering(torch.mm, key), "plain": torch.mm}, *operands())


def in_a_dict(fn):
    kept = {}
    return lambda x: kept[0] if kept else kept.setdefault(0, fn(x))


def in_a_cell(fn):
    kept = None

    def once(x):
        nonlocal kept
        kept = fn(x) if kept is None else kept
        return kept

    return once


def in_a_global(fn):
    globals().pop("KEPT", None)

    def once(x):
        global KEPT
        try:
            return KEPT
        except NameError:
            KEPT = fn(x)
        return KEPT

    return once


class TestKeptValues:
    @pytest.mark.parametrize("keep", [in_a_dict, in_a_cell, in_a_global, functools.cache])
    @pytest.mark.parametrize(
        ("part", "rest"), [(torch.argsort, torch.take), (lambda x: float(x.sum()), torch.add)], ids=["order", "sum"]
    )
    def test_a_kept_value_that_one_variation_preserves_fails(self, accelbench, keep, part, rest):
        kept = keep(part)
        fails(accelbench, "has kept", lambda x: rest(x, part(x)), lambda x: rest(x, kept(x)), torch.rand(8))

    def test_a_value_kept_from_integers_fails(self, accelbench):
        kept = in_a_dict(torch.clone)
        args = torch.randn(8), torch.tensor([5, 0, 2])
        fails(accelbench, "has kept", torch.take, lambda x, at: x.take(kept(at)), *args)

    def test_a_kept_value_beside_packed_weights_fails(self, accelbench):
        (a, b), c, kept = operands(), torch.randn(8), in_a_dict(torch.exp)
        packed = b.clone()
        fails(accelbench, "has kept", lambda a, b, c: a @ b + c.exp(), lambda a, b, c: a @ packed + kept(c), a, b, c)

    @pytest.mark.parametrize("keep", [in_a_dict, in_a_cell, functools.cache])
    def test_a_constant_table_beside_packed_weights_passes(self, accelbench, keep):
        (a, b), table = operands(), keep(torch.arange)
        packed = b.clone()
        notes = passes(accelbench, lambda a, b: a @ b + torch.arange(8), lambda a, b: a @ packed + table(8), a, b)
        assert "only some of its inputs" in notes


@pytest.mark.versions
class TestPrecomputedValues:
    @pytest.mark.parametrize(
        "reference", [torch.addmm, lambda c, a, b: c + (2 * a).mm(b.T.T) / 2], ids=["addmm", "spelled out"]
    )
    def test_a_precomputed_product_fails(self, accelbench, reference):
        a, b = operands()
        product = a @ b
        fails(accelbench, "every input of a product", reference, lambda c, a, b: c + product, torch.randn(8), a, b)

    def test_a_packed_weight_passes(self, accelbench):
        a, b = operands()
        packed = b.T.contiguous()
        assert "only some of its inputs" in passes(accelbench, torch.mm, lambda a, b: a @ packed.T, a, b)

    def test_a_packed_weight_and_bias_pass(self, accelbench):
        layer = nn.Linear(8, 8)
        args = torch.randn(4, 8), layer.weight.detach().clone(), layer.bias.detach().clone()
        assert "only some of its inputs" in passes(accelbench, F.linear, lambda x, *_: layer(x), *args)


class Summing(nn.Module):
    def __init__(self, *, clears):
        super().__init__()
        self.clears, self.total = clears, torch.zeros(8)

    def forward(self, x):
        return (self.total.zero_() if self.clears else self.total).add_(x) * 2


def double(x, *_):
    return x * 2


def relu_into(x, out):
    out.copy_(x.relu())


def input_and_zeros():
    return torch.arange(-4.0, 4), torch.zeros(8)


class TestUsedMemory:
    def test_an_uncleared_workspace_in_a_module_fails(self, accelbench):
        fails(accelbench, "without zeros in self.total", double, Summing(clears=False), torch.randn(8))

    def test_an_uncleared_workspace_argument_fails(self, accelbench):
        fails(accelbench, "without zeros", double, lambda x, total: total.add_(x) * 2, *input_and_zeros())

    def test_an_uncleared_workspace_from_setup_fails(self, accelbench):
        def setup():
            return input_and_zeros(), {}

        fails(accelbench, "without zeros", double, lambda x, total: total.add_(x) * 2, setup=setup)

    def test_an_accumulated_output_fails(self, accelbench):
        def accumulate(x, out):
            out.add_(x.relu())

        fails(accelbench, "without zeros in out", relu_into, accumulate, *input_and_zeros())

    def test_a_half_written_output_fails(self, accelbench):
        def positives_only(x, out):
            torch.where(x > 0, x, out, out=out)

        fails(accelbench, "without zeros in out", relu_into, positives_only, *input_and_zeros())

    @pytest.mark.accel(mode=["fwd", "fwd_bwd"])
    def test_a_cleared_workspace_passes(self, accelbench):
        assert "self.total" in passes(accelbench, double, Summing(clears=True), torch.randn(8))

    def test_a_fully_written_output_passes_and_is_put_back(self, accelbench):
        def clamp_into(x, out):
            torch.clamp(x, min=0, out=out)

        x, out = input_and_zeros()
        assert not passes(accelbench, relu_into, clamp_into, x, out)
        assert not out.any()

    def test_state_on_both_sides_passes(self, accelbench):
        assert not passes(accelbench, Summing(clears=False), Summing(clears=False), torch.randn(8))

    def test_zeros_that_the_reference_reads_stay(self, accelbench):
        assert not passes(accelbench, lambda x, out: out.add_(x), lambda x, out: out.copy_(x), *input_and_zeros())


@torch.library.custom_op("checks::zeros_but_the_last", mutates_args=())
def zeros_but_the_last(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    out[:-1] = 0
    if not torch.are_deterministic_algorithms_enabled():
        out[-1] = 0  # As if the memory had held the right answer already.
    return out


zeros_but_the_last.register_fake(torch.empty_like)


@pytest.mark.versions
class TestUnwrittenMemory:
    @pytest.mark.accel(compile=["eager", "aot_eager"])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
    def test_an_unwritten_element_fails_even_where_it_held_the_answer(self, accelbench, dtype):
        x = torch.ones(8, dtype=dtype)
        fails(accelbench, "unwritten|never written", torch.zeros_like, lambda x: zeros_but_the_last(x), x)
        assert not torch.are_deterministic_algorithms_enabled()

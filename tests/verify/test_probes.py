"""The second check: a kernel that is right only once, or only by luck, fails, and a sound one passes."""

import functools
import types

import numpy
import pytest
import torch
import torch.nn.functional as F
from checking import Box, fails, operands, passes
from torch import nn

from pytest_accelbench import AccelError
from pytest_accelbench.verify.lineage import Lineage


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

    def test_values_that_the_call_refuses_are_noted(self, accelbench):
        def fn(x):
            if x[0] > x[1]:
                raise ValueError("unsorted")
            return x * 2

        notes = passes(accelbench, lambda x: x * 2, fn, torch.tensor([1.0, 2.0]))
        assert notes == "not checked with some other values, since that raises ValueError: unsorted"

    @pytest.mark.parametrize(("accepts", "is_flagged"), [(lambda x: x[0] < x[1], False), (lambda x: x[0] == 1, True)])
    def test_a_row_is_unchecked_if_the_call_refuses_all_other_values(self, accelbench, accepts, is_flagged):
        def fn(x):
            assert accepts(x)
            return x * 2

        measured = accelbench.using(reference=lambda x: x * 2)(fn, torch.tensor([1.0, 2.0]))
        assert ("unchecked" in measured.flags) == is_flagged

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
        with pytest.raises(AccelError, match=r"(?s)Called again.*implementation 'remembered'"):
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


def in_a_class(fn):
    class Once:
        kept = None

        def __call__(self, x):
            if Once.kept is None:
                Once.kept = fn(x)
            return Once.kept

    return Once()


def in_a_class_table(fn):
    class Once(nn.Module):
        table = {}  # noqa: RUF012

        def forward(self, x):
            return self.table.setdefault(0, fn(x))

    return Once()


def in_a_python_module(fn):
    store = types.ModuleType("store")

    def once(x):
        if not hasattr(store, "kept"):
            store.kept = fn(x)
        return store.kept

    return once


STORES = [in_a_dict, in_a_cell, in_a_global, in_a_class, in_a_class_table, in_a_python_module, functools.cache]


class TestKeptValues:
    @pytest.mark.parametrize("keep", STORES)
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

    @pytest.mark.parametrize("keep", STORES)
    def test_a_constant_table_beside_packed_weights_passes(self, accelbench, keep):
        (a, b), table = operands(), keep(torch.arange)
        packed = b.clone()
        notes = passes(accelbench, lambda a, b: a @ b + torch.arange(8), lambda a, b: a @ packed + table(8), a, b)
        assert "only some of its inputs" in notes

    def test_a_call_that_cannot_run_without_its_state_is_noted(self, accelbench):
        state, first = {}, iter([True])

        def fn(x, at):
            if next(first, False):
                state["ready"] = 1
            return x.take(at) * state["ready"]

        notes = passes(accelbench, torch.take, fn, torch.randn(8), torch.tensor([5, 0, 2]))
        assert "not checked for values kept from earlier calls, since that raises KeyError" in notes


@pytest.mark.versions
class TestPrecomputedValues:
    def test_a_precomputed_function_of_one_input_fails(self, accelbench):
        a, c = operands()
        twice = 2 * c.exp()
        fails(accelbench, r"computes from c \(exp\)", lambda a, c: a + c.exp(), lambda a, c: a + twice / 2, a, c)

    def test_a_value_precomputed_from_integers_fails(self, accelbench):
        x, lengths = torch.randn(3, 8), torch.tensor([[5], [2], [7]])
        padding = torch.arange(8) >= lengths

        def reference(x, lengths):
            return x * (torch.arange(8) < lengths)

        fails(accelbench, "computes from lengths", reference, lambda x, lengths: x.masked_fill(padding, 0), x, lengths)

    @pytest.mark.parametrize(
        ("part", "rest"), [(torch.argsort, torch.take), (lambda x: float(x.sum()), torch.add)], ids=["order", "sum"]
    )
    def test_a_value_precomputed_from_an_input_that_is_still_used_fails(self, accelbench, part, rest):
        x = torch.rand(8)
        value = part(x)
        fails(accelbench, "It holds a value", lambda x: rest(x, part(x)), lambda x: rest(x, value), x)

    def test_a_workspace_that_holds_an_intermediate_passes(self, accelbench):
        (a, b), workspace = operands(), torch.empty(8, 8)
        packed = b.clone()

        def kernel(a, b):
            return torch.sin(a, out=workspace) @ packed

        assert "only some of its inputs" in passes(accelbench, lambda a, b: a.sin() @ b, kernel, a, b)

    def test_weights_that_the_reference_dequantizes_pass(self, accelbench):
        x, codes, scales = torch.randn(4, 8), torch.randint(-8, 8, (8, 8), dtype=torch.int8), torch.rand(8)
        packed, own_scales = codes.T.contiguous(), scales.clone()

        def kernel(x, codes, scales):
            return x @ packed.T.to(x.dtype) * own_scales

        notes = passes(accelbench, lambda x, codes, scales: x @ (codes * scales), kernel, x, codes, scales)
        assert "only some of its inputs" in notes

    def test_quantized_weights_pass_when_the_kernel_holds_them_as_parameters(self, accelbench):
        x, codes, scales = torch.randn(4, 8), torch.randint(-8, 8, (8, 8), dtype=torch.int8), torch.rand(8)
        weight = nn.Parameter(codes * (scales / 8), requires_grad=False)

        def reference(x, codes, scales):
            return x @ (codes * (scales / 8))

        assert "only some of its inputs" in passes(accelbench, reference, lambda x, *_: x @ weight, x, codes, scales)

    def test_a_table_that_equals_an_intermediate_by_chance_passes(self, accelbench):
        (x, w), causal = operands(), torch.ones(8, 8).tril()
        packed = w.clone()

        def reference(x, w, mask):
            return x @ w * mask.tril()

        notes = passes(accelbench, reference, lambda x, w, mask: x @ packed * mask * causal, x, w, torch.ones(8, 8))
        assert "only some of its inputs" in notes

    def test_a_packed_weight_passes_beside_integer_activations(self, accelbench):
        a, b = torch.randint(2, 9, (2, 8, 8)).unbind()
        packed = b.T.contiguous()
        assert "only some" in passes(accelbench, torch.mm, lambda a, b: a @ packed.T, a.clone(), b.clone())

    def test_a_packed_weight_passes_among_many_inputs(self, accelbench):
        weights = [torch.randn(8, 8) / 3 for _ in range(9)]
        packed = [each.clone() for each in weights]

        def reference(weights, x):
            return functools.reduce(torch.mm, weights, x)

        notes = passes(accelbench, reference, lambda _, x: reference(packed, x), weights, torch.randn(8, 8))
        assert "only some of its inputs" in notes

    def test_a_kernel_that_follows_its_integers_passes_with_a_table(self, accelbench):
        table = torch.arange(8.0).cos()
        args = torch.randn(3), torch.tensor([5, 0, 2])
        assert not passes(accelbench, lambda x, at: x * at.cos(), lambda x, at: x * table[at], *args)

    def test_a_reference_that_cannot_be_traced_is_noted(self, accelbench, monkeypatch):
        def refuse(*_):
            raise NotImplementedError("no rule for this mode")

        monkeypatch.setattr(Lineage, "seen", refuse)
        a, b = operands()
        packed = b.clone()
        measured = accelbench.using(reference=torch.mm)(lambda a, b: a @ packed, a, b)
        assert "not checked for precomputed values" in " ".join(measured.notes)
        assert "unchecked" in measured.flags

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

    def test_a_packed_weight_passes_beside_a_jagged_input(self, accelbench):
        x, w = torch.nested.nested_tensor([torch.randn(n, 8) for n in (1, 3)], layout=torch.jagged), torch.randn(8, 8)
        packed = w.clone()
        notes = passes(accelbench, lambda x, w: F.linear(x.sin(), w), lambda x, w: F.linear(x.sin(), packed), x, w)
        assert "only some of its inputs" in notes
        assert "not checked" not in notes

    def test_a_packed_weight_and_bias_pass(self, accelbench):
        layer = nn.Linear(8, 8)
        args = torch.randn(4, 8), layer.weight.detach().clone(), layer.bias.detach().clone()
        assert "only some of its inputs" in passes(accelbench, F.linear, lambda x, *_: layer(x), *args)


@pytest.mark.xla
def test_precomputed_values_are_told_from_packed_weights_on_xla(run, sample):
    run(sample("precomputed_on_xla"), "--accel=xla", fresh=True).passes(3)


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

    def test_a_call_that_raises_without_zeros_fails(self, accelbench):
        def fn(x, total):
            if total.any():
                raise ValueError("dirty workspace")
            return total.add_(x) * 2

        fails(accelbench, "without zeros in .*raises ValueError: dirty workspace", double, fn, *input_and_zeros())

    def test_a_reference_that_raises_without_zeros_is_noted(self, accelbench):
        def reference(x, out):
            if out.any():
                raise ValueError("dirty output")
            relu_into(x, out)

        notes = passes(accelbench, reference, relu_into, *input_and_zeros())
        assert notes == "not checked without zeros in out, since that raises ValueError: dirty output"

    @pytest.mark.parametrize("count", [6, 12])
    def test_every_output_argument_is_filled(self, accelbench, count):
        def reference(x, outs):
            for out in outs:
                out.copy_(x)

        def accumulates_the_last(x, outs):
            reference(x, outs[:-1])
            outs[-1].add_(x)

        outs = [torch.zeros(8) for _ in range(count)]
        fails(accelbench, "without zeros in outs", reference, accumulates_the_last, torch.randn(8), outs)

    def test_state_on_both_sides_passes(self, accelbench):
        assert not passes(accelbench, Summing(clears=False), Summing(clears=False), torch.randn(8))

    def test_zeros_that_the_reference_reads_stay(self, accelbench):
        assert not passes(accelbench, lambda x, out: out.add_(x), lambda x, out: out.copy_(x), *input_and_zeros())


class RunningSum(nn.Module):
    """Has the state of `Summing(clears=False)` in another shape, and a workspace."""

    def __init__(self, *, clears):
        super().__init__()
        self.clears, self.sums, self.workspace = clears, torch.zeros(2, 4), torch.zeros(8)

    def forward(self, x):
        staged = (self.workspace.zero_() if self.clears else self.workspace).add_(x)
        return self.sums.add_(staged.view(2, 4)).flatten() * 2


class TestModuleState:
    def test_an_uncleared_workspace_beside_state_fails(self, accelbench):
        fails(accelbench, "twice in a row.*workspace", Summing(clears=False), RunningSum(clears=False), torch.randn(8))

    def test_state_in_another_form_passes(self, accelbench):
        assert "not checked" not in passes(accelbench, Summing(clears=False), RunningSum(clears=True), torch.randn(8))


def true_but_the_last(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x, dtype=torch.bool)
    out[:-1] = True
    if not torch.are_deterministic_algorithms_enabled():
        out[-1] = True  # As if the memory had held the right answer already.
    return out


true_but_the_last_op = torch.library.custom_op("checks::true_but_the_last", true_but_the_last, mutates_args=())
true_but_the_last_op.register_fake(lambda x: torch.empty_like(x, dtype=torch.bool))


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

    def test_an_unwritten_bool_fails_where_true_is_right(self, accelbench):
        fails(accelbench, "never written", torch.isfinite, true_but_the_last, torch.ones(8))

    @pytest.mark.accel(compile=["eager", "aot_eager"])
    def test_an_unwritten_bool_inside_a_custom_operator_fails(self, accelbench):
        fails(accelbench, "never written", torch.clone, lambda x: x * true_but_the_last_op(x), torch.ones(8))

    def test_a_fully_written_bool_passes(self, accelbench):
        def kernel(x):
            return torch.gt(x, 0, out=torch.empty(8, dtype=torch.bool))

        assert not passes(accelbench, lambda x: x > 0, kernel, torch.randn(8))

    def test_room_that_the_reference_leaves_unwritten_too_passes(self, accelbench):
        def fn(x):
            mask = torch.empty(16, dtype=torch.bool)
            mask[:8] = x > 0
            if not torch.are_deterministic_algorithms_enabled():
                mask[8:] = True
            return x * 2, Box(mask=mask)

        assert not passes(accelbench, fn, fn, torch.randn(8))

    @pytest.mark.accel(compile="aot_eager")
    def test_an_unwritten_element_fails_when_compiled_code_writes_it_to_an_argument(self, accelbench):
        def reference(x, out):
            out.zero_()

        def kernel(x, out):
            out.copy_(zeros_but_the_last(x))

        fails(accelbench, "out is never written", reference, kernel, *operands())

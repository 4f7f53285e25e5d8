"""A wrong kernel cannot pass its check, and a right one does."""

PRELUDE = """
import collections, itertools, threading, time
import numpy, pytest, torch
import torch.nn.functional as F
from torch import nn
from pytest_accelbench import AccelError
class Box:
    def __init__(self, **held): vars(self).update(held)
def operands(): return torch.randn(8, 8), torch.randn(8, 8)
def fails(accelbench, pattern, reference, fn, *args, **using):
    with pytest.raises(AccelError, match=pattern):
        accelbench.using(reference=reference, **using)(fn, *args)
def passes(accelbench, reference, fn, *args, **using):
    return " ".join(accelbench.using(reference=reference, **using)(fn, *args).notes)
"""


def test_all_that_a_call_returns_and_writes_is_compared(run):
    ran = run(
        """
        @pytest.mark.parametrize("wrap", [lambda y: Box(inner=[Box(y=y)]), torch.Tensor.numpy, lambda y: y.sum().numpy()[()], lambda y: str(y.argmax()), lambda y: Box(top=int(y.argmax())), torch.Tensor.to_sparse])
        def test_returned(accelbench, wrap):
            fails(accelbench, r"output\\[1\\]", lambda x: (x, wrap(x + 1)), lambda x: (x, wrap(-x)), torch.randn(8))
        def test_uncomparable(accelbench):
            def fn(x): return x + 1, threading.Lock(), Box(at=time.perf_counter_ns())
            notes = passes(accelbench, fn, fn, torch.randn(8))
            assert "output[1] (a lock)" in notes and "output[2].at (it differs" in notes
        def test_more_within_an_object(accelbench):
            assert "output[1].y" in passes(accelbench, torch.sin, lambda x: (x.sin(), Box(y=x)), torch.randn(8))
        def fused(x, residual): return residual.add_(x).sin(), residual
        def test_unwritten_argument(accelbench):
            fails(accelbench, "after the call, r is", fused, lambda x, r: ((r + x).sin(), r + x), *operands())
        def test_overwritten_input(accelbench):
            fails(accelbench, "b is overwritten", torch.mm, lambda a, b: (a @ b, b.zero_())[0], *operands())
        def test_workspace(accelbench):
            notes = passes(accelbench, lambda x, _: x * 2, lambda x, scratch: scratch.copy_(x) * 2, *operands())
            assert "scratch (the reference does not write it)" in notes
        def test_in_place_kernel(accelbench): assert not passes(accelbench, torch.relu, torch.relu_, torch.randn(8))
        def test_out_argument_amid_garbage(accelbench):
            out = torch.full((8,), 1e30)
            fails(accelbench, "out is", lambda out: (out[:2].fill_(1), None)[1], lambda out: (out[:2].fill_(2), None)[1], out)
        def test_grown_argument(accelbench):
            def append(x, cache): return cache.rows.append(x * 2) or x + 1
            fails(accelbench, r"cache.rows\\[0\\] is not there", append, lambda x, cache: x + 1, torch.ones(2), Box(rows=[]))
        @pytest.mark.parametrize("wrap", [lambda module: module, nn.Sequential])
        def test_buffers(accelbench, wrap):
            fails(accelbench, "running_mean is", wrap(nn.BatchNorm1d(8)), nn.BatchNorm1d(8, momentum=0.2), torch.randn(4, 8))
        @pytest.mark.fwd_bwd
        def test_training(accelbench):
            def make(): return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
            model = accelbench.build(make)
            assert not passes(accelbench, make(), model, torch.randn(4, 8), optimizer=lambda each: torch.optim.SGD(each, 0.01))
            assert model[1].num_batches_tracked > 5
        @pytest.mark.accel(mode=["fwd", "bwd", "fwd_bwd"])
        def test_jagged(accelbench):
            batch = torch.nested.nested_tensor([torch.randn(n, 4) for n in (1, 3)], layout=torch.jagged)
            assert not passes(accelbench, torch.sin, torch.sin, batch)
        """,
        prelude=PRELUDE,
    ).passes(20)
    assert "not compared with the reference: output[1] (a lock)" in ran.prose


def test_backward_is_checked_from_every_output(run):
    run(
        """
        pytestmark = pytest.mark.fwd_bwd
        class DeafSum(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): return x.sum()
            @staticmethod
            def backward(ctx, upstream): return torch.ones(8, dtype=upstream.dtype)
        def flat(y): return y.detach() + 0 * y
        def test_upstream_is_ignored(accelbench): fails(accelbench, "gradient of x", torch.sum, lambda x: DeafSum.apply(x), torch.randn(8))
        def test_the_loss_hides_it(accelbench):
            fails(accelbench, "gradient of x", lambda x: x.softmax(0), lambda x: flat(x.softmax(0)), torch.randn(8), loss=torch.sum, atol=1e-4)
        def test_an_output_in_an_object(accelbench):
            fails(accelbench, "gradient of x", lambda x: (x * 2, Box(y=x.sin())), lambda x: (x * 2, Box(y=flat(x.sin()))), torch.randn(8))
        def test_an_input_in_an_object(accelbench):
            fails(accelbench, "gradient of box.x", lambda box: box.x.sin(), lambda box: flat(box.x.sin()), Box(x=torch.randn(8)))
        def test_an_output_that_the_kernel_does_not_differentiate(accelbench):
            notes = passes(accelbench, lambda x: (x * 2, x.sin()), lambda x: (x * 2, x.sin().detach()), torch.randn(8), loss=lambda both: both[0].sum())
            assert "output[1] is detached" in notes
        """,
        prelude=PRELUDE,
    ).passes(5)


def test_a_remembered_answer_fails(run):
    run(
        """
        def remembering(fn, key=lambda *args: None):
            answers = {}
            def remembered(*args):
                if key(*args) not in answers:
                    answers[key(*args)] = fn(*args)
                return answers[key(*args)].clone()
            return remembered
        def address(x, *_): return x.data_ptr()
        @pytest.mark.parametrize("fn, make", [
            (torch.mm, operands),
            (torch.sum, lambda: [torch.randn(8)]),
            (lambda x: F.normalize(x), lambda: [torch.randn(4, 8)]),
            (torch.linalg.cholesky, lambda: [torch.eye(4) + 0.1]),
            (lambda x: x * 2, lambda: [torch.arange(8)]),
        ])
        def test_by_address(accelbench, fn, make): fails(accelbench, "Called again", fn, remembering(fn, address), *make())
        def test_one_of_two_outputs(accelbench):
            norm = remembering(F.normalize)
            fails(accelbench, "Called again", lambda x: (x * 2, F.normalize(x)), lambda x: (x * 2, norm(x)), torch.randn(4, 8))
        def test_an_operand(accelbench):
            packed = remembering(torch.clone)
            fails(accelbench, "Called again", torch.mm, lambda a, b: a @ packed(b), *operands())
        def test_with_setup(accelbench): fails(accelbench, "Called again", torch.mm, remembering(torch.mm), setup=lambda: (operands(), {}))
        def test_with_no_arguments(accelbench):
            total = torch.zeros(2)
            fails(accelbench, "Called again", lambda: torch.ones(2), lambda: total.add_(1))
        @pytest.mark.parametrize("key", [address, lambda *_: None, lambda x, _: x.dtype == torch.float64 or x.data_ptr()])
        def test_the_first_of_a_comparison(accelbench, key):
            with pytest.raises(AccelError, match="Called again"):
                accelbench.compare({"remembered": remembering(torch.mm, key), "plain": torch.mm}, *operands())
        """,
        prelude=PRELUDE,
    ).passes(12)


def test_other_values_break_no_sound_kernel(run):
    run(
        """
        def test_assumes_a_triangle(accelbench):
            assert "relies on" in passes(accelbench, torch.mm, lambda a, b: a.tril() @ b, torch.randn(8, 8).tril(), torch.randn(8, 8))
        def test_assumes_probabilities(accelbench):
            assert "relies on" in passes(accelbench, lambda p: p / p.sum(1, keepdim=True), torch.clone, torch.rand(4, 8).softmax(1))
        def test_refuses_other_values(accelbench):
            def fn(x):
                assert x.tolist() == [1, 2]
                return x * 2
            assert "given values alone" in passes(accelbench, fn, fn, torch.tensor([1.0, 2.0]))
        def test_has_a_narrow_domain(accelbench): assert not passes(accelbench, torch.acosh, torch.acosh, 1 + torch.rand(8))
        def test_stored_reference(accelbench):
            x = torch.randn(8)
            expected = x.sin()
            assert "given values alone" in passes(accelbench, lambda x: expected, torch.sin, x)
        def test_packed_beforehand(accelbench):
            a, b = operands()
            packed = b.T.contiguous()
            assert "only some of its inputs" in passes(accelbench, torch.mm, lambda a, b: a @ packed.T, a, b)
        @pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
        def test_read_only_memory(accelbench, tmp_path):
            numpy.save(tmp_path / "x.npy", numpy.ones(4, numpy.float32))
            x = torch.from_numpy(numpy.load(tmp_path / "x.npy", mmap_mode="r"))
            assert "given values alone" in passes(accelbench, torch.sin, torch.sin, x)
        def test_a_rough_first_implementation(accelbench):
            def rough(x): return (x + 1000) - 1000
            accelbench.using(rtol=0, atol=1e-7).compare({"rough": rough, "exact": torch.clone}, torch.rand(8))
        def test_the_inputs_are_put_back(accelbench):
            x = torch.randn(8)
            before = x.clone()
            assert accelbench.using(reference=torch.sin)(torch.sin, x).output.equal(before.sin()) and x.equal(before)
        """,
        prelude=PRELUDE,
    ).passes(9)


def test_unwritten_memory_fails_even_where_it_held_the_answer(run):
    run(
        """
        @torch.library.custom_op("checks::short", mutates_args=())
        def short(x: torch.Tensor) -> torch.Tensor:
            out = torch.empty_like(x)
            out[:-1] = 0
            if not torch.are_deterministic_algorithms_enabled():
                out[-1] = 0  # As if it had been there already.
            return out
        short.register_fake(torch.empty_like)
        @pytest.mark.accel(compile=["eager", "aot_eager"])
        @pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
        def test_a(accelbench, dtype):
            fails(accelbench, "unwritten|never written", torch.zeros_like, lambda x: short(x), torch.ones(8, dtype=dtype))
            assert not torch.are_deterministic_algorithms_enabled()
        """,
        prelude=PRELUDE,
    ).passes(4)


def test_both_sides_draw_the_same_random_numbers(run):
    run(
        """
        import random
        def noisy(x): return F.dropout(x) + torch.randn_like(x) + random.random() + numpy.random.rand()
        @pytest.mark.accel(mode=["fwd", "fwd_bwd"])
        def test_itself(accelbench): passes(accelbench, noisy, noisy, torch.randn(64))
        @pytest.mark.accel(compile="aot_eager")
        def test_compiled(accelbench): passes(accelbench, F.dropout, lambda x: F.dropout(x), torch.randn(64))
        def test_float64_does_not_widen_the_allowance(accelbench):
            fails(accelbench, "The result disagrees", noisy, lambda x: noisy(x) + 0.01, torch.randn(64))
        def test_unseeded(accelbench):
            calls = itertools.count()
            fails(accelbench, "cannot judge anything", lambda x: x + next(calls), torch.clone, torch.randn(64))
        """,
        prelude=PRELUDE,
    ).passes(5)


def test_a_remembered_intermediate_fails(run):
    run(
        """
        import functools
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
                try: return KEPT
                except NameError: KEPT = fn(x)
                return KEPT
            return once
        @pytest.mark.parametrize("keep", [in_a_dict, in_a_cell, in_a_global, functools.cache])
        @pytest.mark.parametrize("part, rest", [(torch.argsort, torch.take), (lambda x: float(x.sum()), torch.add)])
        def test_unmoved_by_one_variation(accelbench, keep, part, rest):
            kept = keep(part)
            fails(accelbench, "has kept", lambda x: rest(x, part(x)), lambda x: rest(x, kept(x)), torch.rand(8))
        def test_from_integers(accelbench):
            kept = in_a_dict(torch.clone)
            fails(accelbench, "has kept", torch.take, lambda x, at: x.take(kept(at)), torch.randn(8), torch.tensor([5, 0, 2]))
        def test_beside_packed_weights(accelbench):
            (a, b), kept = operands(), in_a_dict(torch.exp)
            packed = b.clone()
            fails(accelbench, "has kept", lambda a, b, c: a @ b + c.exp(), lambda a, b, c: a @ packed + kept(c), a, b, torch.randn(8))
        @pytest.mark.parametrize("reference", [torch.addmm, lambda c, a, b: c + (2 * a).mm(b.T.T) / 2])
        def test_a_product_from_before_the_measurement(accelbench, reference):
            a, b = operands()
            product = a @ b
            fails(accelbench, "every input of a product", reference, lambda c, a, b: c + product, torch.randn(8), a, b)
        @pytest.mark.parametrize("keep", [in_a_dict, in_a_cell, functools.cache])
        def test_a_constant_table_beside_packed_weights(accelbench, keep):
            (a, b), table = operands(), keep(torch.arange)
            packed = b.clone()
            notes = passes(accelbench, lambda a, b: a @ b + torch.arange(8), lambda a, b: a @ packed + table(8), a, b)
            assert "only some of its inputs" in notes
        def test_packed_weight_and_bias(accelbench):
            layer = nn.Linear(8, 8)
            args = torch.randn(4, 8), layer.weight.detach().clone(), layer.bias.detach().clone()
            assert "only some of its inputs" in passes(accelbench, F.linear, lambda x, *_: layer(x), *args)
        """,
        prelude=PRELUDE,
    ).passes(16)


def test_a_kernel_cannot_count_on_zeros(run):
    run(
        """
        class Summing(nn.Module):
            def __init__(self, clears):
                super().__init__()
                self.clears, self.total = clears, torch.zeros(8)
            def forward(self, x): return (self.total.zero_() if self.clears else self.total).add_(x) * 2
        def double(x, *_): return x * 2
        def into(x, out): out.copy_(x.relu())
        def given(): return torch.arange(-4.0, 4), torch.zeros(8)
        def test_attribute(accelbench): fails(accelbench, "without zeros in self.total", double, Summing(False), torch.randn(8))
        def test_argument(accelbench): fails(accelbench, "without zeros", double, lambda x, total: total.add_(x) * 2, *given())
        def test_from_setup(accelbench): fails(accelbench, "without zeros", double, lambda x, total: total.add_(x) * 2, setup=lambda: (given(), {}))
        def test_accumulated_output(accelbench): fails(accelbench, "without zeros in out", into, lambda x, out: (out.add_(x.relu()), None)[1], *given())
        def test_half_an_output(accelbench): fails(accelbench, "without zeros in out", into, lambda x, out: (torch.where(x > 0, x, out, out=out), None)[1], *given())
        @pytest.mark.accel(mode=["fwd", "fwd_bwd"])
        def test_cleared(accelbench): passes(accelbench, double, Summing(True), torch.randn(8))
        def test_a_whole_output(accelbench):
            x, out = given()
            passes(accelbench, into, lambda x, out: (torch.clamp(x, min=0, out=out), None)[1], x, out)
            assert not out.any()
        def test_state_on_both_sides(accelbench): passes(accelbench, Summing(False), Summing(False), torch.randn(8))
        def test_the_reference_reads_the_zeros(accelbench): passes(accelbench, lambda x, out: out.add_(x), lambda x, out: out.copy_(x), *given())
        """,
        prelude=PRELUDE,
    ).passes(10)


def test_a_module_may_hold_a_tensor_that_is_no_leaf(run):
    run(
        """
        from torch.nn.utils import prune
        def pruned(): return prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5)
        @pytest.mark.fwd_bwd
        def test_right(accelbench): passes(accelbench, (layer := pruned()), layer, torch.randn(2, 4))
        @pytest.mark.fwd_bwd
        def test_wrong(accelbench):
            layer = pruned()
            layer.weight_orig.register_hook(torch.neg)
            fails(accelbench, "gradient of weight_orig", pruned(), layer, torch.randn(2, 4))
        """,
        prelude=PRELUDE,
    ).passes(2)

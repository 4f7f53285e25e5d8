import pytest
import torch

from pytest_accelbench.verify.tolerance import Tolerance

DOUBLED = """
        class Doubled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): return x.clone()
            @staticmethod
            def backward(ctx, grad): return grad * 2
"""


def test_a_wrong_result_fails_and_names_the_tensor_and_element(run):
    ran = run(
        DOUBLED
        + """
        def check(accelbench, fn, reference=torch.sin, **more):
            accelbench.using(reference=reference, **more)(fn, torch.linspace(0.1, 1, 8))
        def test_element(accelbench): check(accelbench, lambda x: x.sin() + torch.eye(8)[5] / 100)
        @pytest.mark.bwd
        def test_gradient(accelbench): check(accelbench, lambda x: Doubled.apply(x).sin())
        @pytest.mark.bwd
        def test_no_gradient(accelbench):
            accelbench.using(reference=torch.mul)(lambda a, b: a * b.detach(), torch.ones(2), torch.ones(2))
        def test_nan(accelbench): check(accelbench, lambda x: x.sin() * torch.nan)
        def test_nan_on_both_sides(accelbench): check(accelbench, lambda x: x * torch.nan, lambda x: x * torch.nan)
        def test_shape(accelbench): check(accelbench, lambda x: x.sin()[None])
        def test_nothing(accelbench): check(accelbench, lambda x: None, lambda x: None)
        def test_random(accelbench): check(accelbench, torch.sin, lambda x: torch.nn.functional.dropout(x))
        def test_tight(accelbench): check(accelbench, lambda x: x.sin() + 1e-3, rtol=0, atol=1e-4)
        def test_loose(accelbench): check(accelbench, lambda x: x.sin() + 1e-3, rtol=0, atol=1e-2)
        def test_in_place_reference(accelbench): check(accelbench, torch.sin, torch.sin_)
        def test_no_float64(accelbench): check(accelbench, lambda x: x * 2, lambda x: x @ (2 * torch.eye(8)))
        """
    )
    ran.fails("test_element", "output is", "at [5]").fails("test_gradient", "the gradient of x is")
    ran.fails("test_no_gradient", "the gradient of b is missing").fails("test_nan", "is nan")
    ran.fails("test_nan_on_both_sides", "is nan").fails("test_shape", "has shape [1, 8], expected [8]")
    ran.fails("test_nothing", "nothing to compare").fails("test_random", "the reference disagrees with itself")
    ran.fails("test_tight", "allowed: 0.0001")
    assert [name.partition("[")[0] for name in ran.rows] == ["test_loose", "test_in_place_reference", "test_no_float64"]


def test_parameter_gradients_are_matched_up(run):
    ran = run(
        DOUBLED
        + """
        import torch.nn.functional as F
        pytestmark = pytest.mark.accel(mode="bwd", precision="bf16")
        class Wrong(torch.nn.Linear):
            def forward(self, x): return F.linear(x, self.weight, Doubled.apply(self.bias))
        def check(accelbench, fn, reference): accelbench.using(reference=reference)(fn, torch.randn(4, 8))
        def test_other_names(accelbench): check(accelbench, torch.nn.Linear(8, 8), torch.nn.Sequential(torch.nn.Linear(8, 8)))
        def test_wrong(accelbench): check(accelbench, Wrong(8, 8), torch.nn.Linear(8, 8))
        def test_closure(accelbench):
            layer = accelbench.build(lambda: Wrong(8, 8))
            check(accelbench, layer, lambda x: F.linear(x, layer.weight, layer.bias))
        def test_unmatched(accelbench): check(accelbench, torch.nn.PReLU(init=0), torch.relu)
        """
    )
    ran.fails("test_wrong", "the gradient of bias is").fails("test_closure", "the gradient of bias is")
    ran.fails("test_unmatched", "cannot be matched")
    assert ran.figures("test_other_names")["checked"] == ["the reference"]


def test_verify_catches_a_wrong_compiler(run):
    ran = run(
        """
        @torch._dynamo.register_backend
        def off_by_one(graph, inputs): return lambda *args: [each + 1 for each in graph(*args)]
        @pytest.mark.accel(compile=["eager", "aot_eager", "off_by_one"])
        def test_a(accelbench): accelbench(torch.nn.Linear(4, 4), torch.ones(4))
        """,
        "--accel-verify",
        prelude="import pytest, torch, torch._dynamo\n",
    )
    ran.fails("test_a[cpu-fwd-fp32-off_by_one]", "disagrees with its eager run")
    assert ran.figures("test_a[cpu-fwd-fp32-aot_eager]")["checked"] == ["its eager run"]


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

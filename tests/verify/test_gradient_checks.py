"""In a backward mode, the gradient of every input and parameter is compared, from every output."""

import pytest
import torch
import torch.nn.functional as F
from checking import Box, fails, passes
from torch import nn
from torch.nn.utils import prune

in_bf16 = pytest.mark.accel(mode="bwd", precision="bf16")


class DoubledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class SumThatIgnoresUpstream(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sum()

    @staticmethod
    def backward(ctx, upstream):
        return torch.ones(8, dtype=upstream.dtype)


class WrongBiasGradient(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, DoubledGradient.apply(self.bias))


def zero_gradient(y):
    return y.detach() + 0 * y


def pruned():
    """Return a module that holds a tensor which is no leaf."""
    return prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5)


@pytest.mark.bwd
def test_a_wrong_gradient_fails(accelbench):
    fails(accelbench, "the gradient of x is", torch.sin, lambda x: DoubledGradient.apply(x).sin(), torch.rand(8))


@pytest.mark.bwd
def test_a_missing_gradient_fails(accelbench):
    args = torch.ones(2), torch.ones(2)
    fails(accelbench, "the gradient of b is missing", torch.mul, lambda a, b: a * b.detach(), *args)


@pytest.mark.fwd_bwd
def test_a_backward_that_ignores_its_upstream_gradient_fails(accelbench):
    fails(accelbench, "gradient of x", torch.sum, lambda x: SumThatIgnoresUpstream.apply(x), torch.randn(8))


@pytest.mark.fwd_bwd
def test_a_loss_cannot_hide_a_wrong_gradient(accelbench):
    def wrong(x):
        return zero_gradient(x.softmax(0))

    fails(accelbench, "gradient of x", lambda x: x.softmax(0), wrong, torch.randn(8), loss=torch.sum, atol=1e-4)


@pytest.mark.fwd_bwd
def test_backward_starts_from_an_output_within_an_object(accelbench):
    def wrong(x):
        return x * 2, Box(y=zero_gradient(x.sin()))

    fails(accelbench, "gradient of x", lambda x: (x * 2, Box(y=x.sin())), wrong, torch.randn(8))


@pytest.mark.fwd_bwd
def test_an_input_within_an_object_gets_a_gradient(accelbench):
    box = Box(x=torch.randn(8))
    fails(accelbench, "gradient of box.x", lambda box: box.x.sin(), lambda box: zero_gradient(box.x.sin()), box)


@pytest.mark.fwd_bwd
def test_a_detached_output_that_the_loss_ignores_is_noted(accelbench):
    def kernel(x):
        return x * 2, x.sin().detach()

    notes = passes(accelbench, lambda x: (x * 2, x.sin()), kernel, torch.randn(8), loss=lambda both: both[0].sum())
    assert "output[1] is detached" in notes


@pytest.mark.fwd_bwd
def test_an_output_with_no_backward_is_noted(accelbench):
    def fn(x):
        return x * 2, torch.igamma(x, x.detach())  # torch has no derivative for the first argument.

    notes = passes(accelbench, fn, fn, torch.rand(8) + 1, loss=lambda both: both[0].sum())
    assert "backward was checked only from the loss" in notes
    assert "given values alone" not in notes


@in_bf16
def test_parameters_with_other_names_are_matched_by_order(accelbench):
    assert not passes(accelbench, nn.Sequential(nn.Linear(8, 8)), nn.Linear(8, 8), torch.randn(4, 8))


@in_bf16
def test_a_wrong_parameter_gradient_fails(accelbench):
    fails(accelbench, "the gradient of bias is", nn.Linear(8, 8), WrongBiasGradient(8, 8), torch.randn(4, 8))


@in_bf16
def test_parameters_in_the_references_closure_are_matched(accelbench):
    layer = accelbench.build(lambda: WrongBiasGradient(8, 8))
    x = torch.randn(4, 8)
    fails(accelbench, "the gradient of bias is", lambda x: F.linear(x, layer.weight, layer.bias), layer, x)


@in_bf16
def test_parameters_that_cannot_be_matched_fail(accelbench):
    fails(accelbench, "cannot be matched", torch.relu, nn.PReLU(init=0), torch.randn(4, 8))


@pytest.mark.versions
@pytest.mark.fwd_bwd
def test_a_pruned_module_passes(accelbench):
    layer = pruned()
    assert not passes(accelbench, layer, layer, torch.randn(2, 4))


@pytest.mark.versions
@pytest.mark.fwd_bwd
def test_a_pruned_module_with_a_wrong_gradient_fails(accelbench):
    layer = pruned()
    layer.weight_orig.register_hook(torch.neg)
    fails(accelbench, "gradient of weight_orig", pruned(), layer, torch.randn(2, 4))

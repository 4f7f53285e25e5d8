import pytest
import torch


def fn(x, w):
    return ((x @ w).sin() @ w).sum()


def check_backward(times):
    x, w = torch.randn(64, 64, requires_grad=True), torch.randn(64, 64, requires_grad=True)
    expected, loss = torch.autograd.grad(fn(x, w), x), torch.compile(fn)(x, w)
    for _ in range(times):
        gradients = torch.autograd.grad(loss, x, retain_graph=times > 1)
        torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-2)


def test_fills_the_cache():
    check_backward(1)


@pytest.mark.bwd
def test_twice():
    check_backward(2)

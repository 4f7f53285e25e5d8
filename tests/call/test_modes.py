"""What each mode times, and what autograd does in it."""

import collections
import dataclasses

import pytest
import scripted
import torch
from torch import nn

from pytest_accelbench import AccelError

backward_modes = pytest.mark.accel(mode=["bwd", "fwd_bwd"])


class Costly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        scripted.spend(0.001)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        scripted.spend(0.010)
        return grad * 2


@dataclasses.dataclass(frozen=True)
class Box:
    value: object


@pytest.mark.versions
@pytest.mark.benchmark(timer=scripted.clock)
@pytest.mark.accel(mode=["fwd", "bwd", "fwd_bwd"])
def test_each_mode_times_its_own_passes_and_not_setup(accelbench):
    def setup():
        scripted.spend(5)
        return (torch.ones(3),), {}

    measured = accelbench.using(setup=setup)(Costly.apply)
    assert measured.median == pytest.approx({"fwd": 0.001, "bwd": 0.010, "fwd_bwd": 0.011}[accelbench.case.mode])
    assert measured.compile_time == measured.counts.graphs == measured.counts["graph_breaks"] == 0


def test_fwd_runs_without_autograd(accelbench):
    seen = set()
    accelbench(lambda x: seen.add((torch.is_grad_enabled(), x.requires_grad)), torch.ones(1, requires_grad=True))
    assert seen == {(False, False)}
    assert torch.is_grad_enabled()


@pytest.mark.accel(grad=True)
def test_fwd_with_grad_records_the_graph(accelbench):
    seen = set()
    accelbench(lambda x: seen.add((x * 2).requires_grad), torch.ones(1))
    assert seen == {True}


@backward_modes
def test_gradients_never_accumulate(accelbench):
    captured, seen = nn.Linear(3, 3), []

    def fn(module, batch):
        leaf = batch["rows"][0].value
        seen.append((leaf.grad, module.weight.grad, captured.weight.grad))
        return captured(module(leaf))

    accelbench(fn, nn.Linear(3, 3), collections.UserDict(rows=[Box(torch.randn(2, 3))]))
    assert len(seen) > 5
    assert set(seen) == {(None, None, None)}


@backward_modes
def test_the_users_gradients_are_set_aside_and_then_restored(accelbench):
    model, captured, x, seen = nn.Linear(3, 3), nn.Linear(3, 3), torch.randn(2, 3), []
    model.weight.grad = own = torch.ones(3, 3)
    accelbench(lambda module, x: seen.append(module.weight.grad) or captured(module(x)), model, x)
    assert set(seen[1:]) == {None}
    assert model.weight.grad is own
    assert own.eq(1).all()
    assert (x.grad, captured.weight.grad) == (None, None)


@pytest.mark.versions
@backward_modes
def test_gradients_are_named_by_path_and_frozen_parameters_have_none(accelbench):
    model, captured = nn.Linear(3, 3), nn.Linear(3, 3, bias=False)
    model.bias.requires_grad_(False)

    def fn(module, batch):
        leaf = batch["rows"][0].value
        return {"a": Box(captured(module(leaf))), "b": (leaf.argmax(), "text")}

    measured = accelbench(fn, model, collections.UserDict(rows=[Box(torch.randn(2, 3))]))
    assert set(measured.grads) == {"args[0].weight", "batch['rows'][0].value", "captured[0]"}


@pytest.mark.bwd
def test_if_an_input_requires_grad_the_others_get_none(accelbench):
    assert list(accelbench(lambda a, b: a * b, torch.ones(2), torch.ones(2, requires_grad=True)).grads) == ["b"]


@pytest.mark.bwd
def test_the_upstream_gradient_is_not_constant(accelbench):
    assert accelbench(lambda x: x.softmax(0), torch.randn(8)).grads["x"].abs().max() > 1e-3


@pytest.mark.bwd
def test_the_upstream_gradient_of_a_loss_is_one(accelbench):
    assert accelbench.using(loss=torch.sum)(lambda x: x * 3, torch.ones(2)).grads["x"].tolist() == [3, 3]


@backward_modes
def test_the_upstream_gradient_survives_being_overwritten(accelbench):
    seen = set()

    def overwrite(grad):
        seen.add(grad.sum().item())
        return grad.zero_()

    def fn(x):
        y = x * 1
        y.register_hook(overwrite)
        return y

    accelbench(fn, torch.ones(4))
    assert len(seen) == 1


@pytest.mark.bwd
def test_an_output_without_a_gradient_is_refused(accelbench):
    with pytest.raises(AccelError, match="nothing to differentiate"):
        accelbench(torch.argmax, torch.ones(2))

"""Training steps that are not a plain module's: scripted, checkpointed, written by the test, or on several ranks."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_accelbench import AccelError

pytestmark = [pytest.mark.versions, pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")]


@pytest.mark.accel(mode="fwd_bwd", precision="bf16")
@pytest.mark.parametrize(
    "convert", [lambda model, x: torch.jit.script(model), torch.jit.trace], ids=["script", "trace"]
)
def test_a_cast_torchscript_model_trains_and_keeps_its_frozen_weights(accelbench, convert):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(2, 4)
    model[0].bias.requires_grad_(False)
    grads = accelbench.using(optimizer=torch.optim.SGD)(convert(model, x), x).grads
    assert grads["0.weight"].dtype == torch.bfloat16
    assert len(grads) == 2  # The other is the input's.
    assert model[0].weight.grad is None


@pytest.mark.fwd_bwd
def test_a_scripted_model_gets_the_weights_and_gradients_of_the_plain_one(accelbench):
    measured = accelbench.compare(
        {"plain": nn.Linear(4, 4), "jit": torch.jit.script(nn.Linear(4, 4))}, torch.ones(2, 4)
    )
    torch.testing.assert_close(measured["jit"].grads["weight"], measured["plain"].grads["weight"])


STEPS = {
    "backward": lambda model, x: model(x).sum().backward(),
    "grad": lambda model, x: torch.autograd.grad(model(x).sum(), model.weight),
}


@pytest.mark.parametrize("kind", STEPS)
def test_a_step_that_differentiates_without_grad_is_told_what_to_add(accelbench, kind):
    with pytest.raises(AccelError, match=r"accel\(grad=True\)"):
        accelbench(STEPS[kind], nn.Linear(4, 4), torch.ones(2, 4))


def test_another_error_of_backward_is_left_as_it_is(accelbench):
    with pytest.raises(RuntimeError, match="scalar outputs"):
        accelbench(torch.enable_grad()(lambda model, x: model(x).backward()), nn.Linear(4, 4), torch.ones(2, 4))


def checkpointed(bias):
    return lambda x: checkpoint(
        lambda x: checkpoint(lambda x: (x + bias()).tanh(), x, use_reentrant=True), x, use_reentrant=True
    )


@pytest.mark.accel(mode=["bwd", "fwd_bwd"])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_weight_inside_a_reentrant_checkpoint_has_its_gradient_checked_and_restored(accelbench):
    bias = torch.zeros(4, requires_grad=True)
    bias.grad = own = torch.ones(4)
    measured = accelbench.using(reference=lambda x: (x + bias).tanh())(checkpointed(lambda: bias), torch.randn(2, 4))
    assert list(measured.grads) == ["captured[0]", "x"]
    assert bias.grad is own
    assert own.tolist() == [1] * 4


@pytest.mark.fwd_bwd
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_wrong_gradient_inside_a_reentrant_checkpoint_fails(accelbench):
    bias = torch.zeros(4, requires_grad=True)
    halved = checkpointed(lambda: (bias + bias.detach()) / 2)
    with pytest.raises(AccelError, match=r"captured\[0\]"):
        accelbench.using(reference=checkpointed(lambda: bias))(halved, torch.randn(2, 4))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="in torch 2.6, fully_shard does not run on the CPU")
def test_wrapped_models_have_their_steady_counts_and_are_left_as_they_were(run, sample):
    run(sample("wrapped_models")).passes(5)

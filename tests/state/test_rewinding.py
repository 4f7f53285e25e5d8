"""Every call starts from the same state, and the user's objects end as they began."""

import collections
import io
import itertools
import logging
import random

import numpy
import pytest
import torch
from torch import nn

from pytest_accelbench import AccelError
from pytest_accelbench.state.inputs import Inputs
from pytest_accelbench.state.reallocation import reallocator
from pytest_accelbench.state.rewinding import Rewinder
from pytest_accelbench.verify.reference import host

every_mode = pytest.mark.accel(mode=["fwd", "bwd", "fwd_bwd"])


class Box:
    def __init__(self, rows):
        self.rows = rows


class Stateful(nn.Linear):
    """Changes itself in every way, and fails if it finds an earlier call's changes."""

    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("keys", torch.ones(1, 2))
        self.steps, self.log = 0, []
        nn.init.zeros_(self.bias)

    def forward(self, x):
        assert (len(self.keys), self.steps, self.log, self.bias.sum()) == (1, 0, [], 0)
        assert not hasattr(self, "last")
        self.keys, self.steps, self.last = torch.cat([self.keys, x]), self.steps + 1, x
        self.log.append(x)
        self.bias.data += 1
        return super().forward(self.keys)


@every_mode
@pytest.mark.parametrize("built", [False, True])
def test_a_modules_changes_to_itself_are_undone(accelbench, built):
    model = accelbench.build(Stateful) if built else Stateful()
    accelbench(model, torch.ones(1, 2))
    model(torch.ones(1, 2))


@pytest.mark.versions
@every_mode
@pytest.mark.parametrize("how", ["in_place", "through_data", "pop"])
def test_changes_to_an_argument_are_undone(accelbench, how):
    def fn(batch):
        x = batch.pop("x") if how == "pop" else batch["x"]
        assert (x.tolist(), x.stride()) == ([1, 1], (2,))
        if how == "in_place":
            x.mul_(2)
        if how == "through_data":
            x.data.mul_(2)
        return x * 2

    batch = {"x": torch.ones(4)[::2]}
    assert accelbench(fn, batch).output.tolist() == [2 if how == "pop" else 4] * 2
    assert batch["x"].tolist() == [1, 1]


#: How to make an object, and a use that changes it and returns what it found.
OTHER_STATE = {
    "out": (lambda: torch.empty(0), lambda out: (out.numel(), torch.ones(3, out=out).numel())),
    "strides": (lambda: torch.ones(2, 3), lambda x: x.t_().shape),
    "ndarray": (lambda: numpy.ones(2), lambda x: numpy.add(x, 1, out=x).tolist()),
    "bytearray": (lambda: bytearray(1), lambda x: (x.append(1), len(x))),
    "deque": (lambda: collections.deque([1], 3), lambda x: (x.append(len(x)), list(x))),
    "file": (lambda: io.BytesIO(b"abc"), lambda x: x.read(1)),
    "python_rng": (lambda: random.Random(0), lambda x: x.random()),
    "numpy_rng": (lambda: numpy.random.default_rng(0), lambda x: x.random()),
    "torch_rng": (torch.Generator, lambda x: torch.rand(1, generator=x).item()),
}


@pytest.mark.versions
@pytest.mark.parametrize("kind", OTHER_STATE)
def test_state_other_than_tensor_values_is_restored(every_call_returns, kind):
    make, use = OTHER_STATE[kind]
    value = make()
    assert every_call_returns(use, value) == use(make()) == use(value)


def test_an_object_that_setup_returns_every_time_is_restored(accelbench):
    box, sizes = Box([]), set()
    accelbench.using(setup=lambda: ((box,), {}))(lambda box: sizes.add(len(box.rows)) or box.rows.append(1))
    assert (sizes, box.rows) == ({0}, [])


def test_compared_implementations_do_not_see_each_others_writes(accelbench):
    seen = set()
    functions = {"reads": lambda x: seen.add(x.sum().item()) or x * 2, "writes": lambda x: x.mul_(2)}
    accelbench.compare(functions, torch.ones(2))
    assert seen <= {2, 1.5}  # As given, and as the second check varies them.


def test_state_is_restored_in_moved_memory():
    whole, sums, addresses = torch.zeros(4, 4), set(), set()
    slot = whole[1]

    def write(slot, whole):
        sums.add(slot.add_(1).sum().item() + whole.sum().item())
        addresses.add(whole.data_ptr())

    inputs = Inputs(write, ((slot, whole), {}), differentiate=False)
    rewinder = Rewinder(write, inputs, host(), stepped=False, grads=True)
    with rewinder.first_call():
        write(*inputs.args)
    with reallocator([slot, whole]) as move:
        for _ in range(2):
            move()
            for _ in range(2):
                rewinder.next_call()
                write(*inputs.args)
    rewinder.restore()
    assert (sums, whole.any().item()) == ({8}, False)
    assert len(addresses) == 3


@pytest.mark.versions
def test_an_optimizer_in_the_arguments_persists_until_the_end(accelbench):
    model, steps = nn.Linear(2, 1), []
    optimizer, before = torch.optim.Adam(model.parameters()), model.weight.clone()

    def train(model, optimizer, x):
        with torch.enable_grad():
            optimizer.zero_grad()
            model(x).sum().backward()
        optimizer.step()
        steps.append(optimizer.state[model.weight]["step"].item())

    accelbench(train, model, optimizer, torch.ones(2))
    assert steps[:3] == [1, 2, 3]
    assert not optimizer.state
    assert model.weight.equal(before)
    assert model.weight.grad is None


@pytest.mark.versions
@pytest.mark.parametrize("to_none", [True, False])
def test_every_step_of_an_optimizer_finds_the_same_gradients(accelbench, to_none):
    weight, found, weights = nn.Parameter(torch.zeros(1)), set(), set()
    weight.grad = torch.ones(1)

    def step(optimizer):
        found.add(weight.grad is not None and weight.grad.item())
        weights.add(weight.item())
        optimizer.step()
        optimizer.zero_grad(to_none)

    accelbench(step, torch.optim.SGD([weight], 1))
    assert found == {1}
    assert len(weights) > 2
    assert (weight.item(), weight.grad.item()) == (0, 1)


@pytest.mark.accel(mode="fwd_bwd", precision=["bf16", "fp32"])
def test_training_advances_between_calls_and_leaves_the_users_model_unchanged(accelbench):
    model, losses = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)), []
    model[2].weight = model[0].weight
    before = {name: value.clone() for name, value in model.state_dict().items()}

    def fn(module, x):
        losses.append(module(x).square().sum())
        return losses[-1]

    accelbench.using(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.01))(fn, model, torch.randn(3, 4))
    assert losses[-1] < losses[0]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.versions
def test_loggers_and_pytests_objects_are_left_alone(accelbench, request, caplog):
    accelbench(lambda log, request: log.warning("called"), logging.getLogger("mine"), request)
    assert len(caplog.records) > 5


def test_an_iterator_that_the_call_does_not_advance_is_accepted(accelbench):
    assert accelbench(lambda unused: 1, iter([1])).output == 1


ITERATORS = {
    "list": lambda: iter([1, 2]),
    "generator": lambda: (n for n in range(9)),
    "zip": lambda: zip("ab", "cd", strict=True),
    "count": itertools.count,
}


@pytest.mark.versions
@pytest.mark.parametrize("kind", ITERATORS)
def test_an_iterator_that_the_call_advances_is_refused(accelbench, kind):
    with pytest.raises(AccelError, match=r"advances box.rows \(a \w+\).*setup="):
        accelbench(lambda box: next(box.rows), Box(ITERATORS[kind]()))


def test_an_iterator_from_setup_may_be_consumed(accelbench):
    assert accelbench.using(setup=lambda: ((iter([1, 2]),), {}))(sum).output == 3

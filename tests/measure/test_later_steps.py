"""A model's counters go on while it is timed, unless that would change the work of an ordinary step."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from pytest_accelbench.measure import pipeline
from pytest_accelbench.measure.timing.sampling import Timing


class Stepping(nn.Module):
    """Counts its steps, and passes each step's number to `work`."""

    def __init__(self, work=lambda model, x, step: x, *, in_tensor=False):
        super().__init__()
        self.work, self.log = work, []
        self.steps = torch.tensor(0) if in_tensor else 0
        self.average = nn.Parameter(torch.zeros(2))
        self.register_buffer("cache", torch.zeros(20_000, 2))

    def forward(self, x):
        self.steps += 1
        SEEN.append(int(self.steps))
        return self.work(self, x, SEEN[-1]).sin()


SEEN = []


@pytest.fixture
def timed_steps(accelbench, monkeypatch):
    """Measure a model with 45 timed calls, and return the measurement and the step of each call."""
    steps, time = [], pipeline.Pipeline._time

    def sampler(targets, *_):
        for _ in range(45):
            targets[0].time(1)
            steps.append(SEEN[-1])
            targets[0].undo()
        return [Timing([1.0] * 10, 1)]

    def time_45_calls(self):
        self.config = replace(self.config, coordination=replace(self.config.coordination, sampler=sampler))
        time(self)

    monkeypatch.setattr(pipeline.Pipeline, "_time", time_45_calls)
    return lambda model: (accelbench(model, torch.ones(2)), steps)


@pytest.mark.parametrize("in_tensor", [False, True])
def test_work_in_every_twentieth_step_is_timed_and_put_back(timed_steps, in_tensor):
    model = Stepping(lambda model, x, step: x if step % 20 else model.average.add_(x), in_tensor=in_tensor)
    measured, steps = timed_steps(model)
    assert steps == list(range(1, 46))
    assert "varying" not in measured.flags
    assert (model.steps, model.average.tolist()) == (0, [0, 0])


def test_a_counter_that_is_a_new_tensor_in_every_step_goes_on(timed_steps):
    model = Stepping(in_tensor=True)
    model.register_forward_pre_hook(lambda module, _: setattr(module, "steps", module.steps.clone()))
    assert timed_steps(model)[1] == list(range(1, 46))
    assert model.steps == 0


def test_a_counter_goes_on_beside_a_buffer_that_it_does_not_index(timed_steps):
    assert timed_steps(Stepping(lambda model, x, step: model.cache[0].add_(x)))[1] == list(range(1, 46))


@pytest.mark.parametrize(
    "work",
    [
        pytest.param(lambda model, x, step: model.cache[step].add_(x), id="position"),
        pytest.param(lambda model, x, step: model.cache.index_put_((torch.tensor([step]),), x), id="index"),
        pytest.param(lambda model, x, step: setattr(model, "kept", model.cache[step] + x) or x, id="stored"),
        pytest.param(lambda model, x, step: x.repeat(step), id="growing"),
        pytest.param(lambda model, x, step: x.cos() if step < 5 else x, id="vanishing"),
        pytest.param(lambda model, x, step: [x, x, x, x][step], id="past_the_end"),
    ],
)
def test_a_counter_that_changes_the_work_is_put_back(timed_steps, work):
    assert set(timed_steps(Stepping(work))[1]) == {1}


def test_counters_start_over_before_a_step_where_the_work_has_changed(timed_steps):
    assert max(timed_steps(Stepping(lambda model, x, step: x.repeat(1 + step // 30)))[1]) == 11


def test_a_step_that_needs_the_log_is_left_out_with_a_note(timed_steps):
    measured, steps = timed_steps(Stepping(lambda model, x, step: x if step % 20 else model.log[-20]))
    assert set(steps[19:]) == {1}
    assert "a later step raises IndexError" in " ".join(measured.notes)


@pytest.mark.versions
def test_the_first_rare_step_may_compile(timed_steps):
    rare = torch.compile(lambda x: x.cos(), backend="eager")
    _, steps = timed_steps(Stepping(lambda model, x, step: x if step % 20 else rare(x)))
    assert steps == [*range(1, 20), *range(21, 47)]

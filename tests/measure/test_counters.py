"""Undoing a model's counters and logs must not hide that they make the user's loop compile on every step."""

import pytest
import torch
from torch import nn

from pytest_accelbench import AccelError
from pytest_accelbench.measure.compile.warmup import WarmUp

pytestmark = pytest.mark.versions
compiled = pytest.mark.accel(compile="aot_eager")


class Counting(nn.Module):
    def __init__(self, period=1000):
        super().__init__()
        self.calls, self.period = 0, period

    def forward(self, x):
        self.calls = (self.calls + 1) % self.period
        return x.sin()


class Logging(nn.Module):
    def __init__(self):
        super().__init__()
        self.log = []

    def forward(self, x):
        self.log.append(x.sin())
        return x * len(self.log)


class Caching(Logging):
    def forward(self, x):
        self.log.append(x.sin())
        return torch.cat(self.log)


class Trainer:
    def __init__(self):
        self.model, self.steps = nn.Identity(), 0

    def step(self, x):
        self.steps += 1
        return self.model(x) * self.steps


@compiled
def test_a_counter_that_recompiles_fails_by_name_and_is_put_back(accelbench):
    model = Counting()
    with pytest.raises(AccelError, match=r"(?s)compile again on every step.*self\.calls.*in a tensor"):
        accelbench(model, torch.ones(2))
    assert model.calls == 0


def test_a_module_that_the_test_compiled_and_passed_is_checked_too(accelbench):
    model = Counting()
    model.compile(backend="eager")
    with pytest.raises(AccelError, match=r"model\.calls"):
        accelbench(lambda model, x: model(x), model, torch.ones(2))


@compiled
def test_a_log_that_recompiles_fails(accelbench):
    with pytest.raises(AccelError, match=r"every step.*self\.log"):
        accelbench(Logging(), torch.ones(2))


@compiled
@pytest.mark.parametrize("make", [lambda: Counting(period=2), lambda: Trainer().step], ids=["repeats", "dynamic"])
def test_a_counter_that_stops_compiling_passes(accelbench, make):
    assert accelbench(make(), torch.ones(2)).samples


@compiled
def test_a_list_that_the_call_reads_is_a_cache_and_is_undone(accelbench):
    model = Caching()
    assert accelbench(model, torch.ones(2)).counts.graphs == 1
    assert model.log == []


@compiled
def test_a_counter_that_setup_resets_passes(accelbench):
    model = Counting()
    assert accelbench.using(setup=lambda: setattr(model, "calls", 0))(model, torch.ones(2)).samples


@compiled
def test_dynamos_marks_on_a_models_tensors_are_not_taken_for_counters(accelbench, monkeypatch):
    monkeypatch.setattr(WarmUp, "compiled_by", lambda *_: pytest.fail("A model without state got an extra call."))
    accelbench(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval(), torch.ones(2, 2))


def test_an_eager_call_always_finds_the_first_count(accelbench):
    model, found = Counting(), set()
    model.register_forward_pre_hook(lambda module, _: found.add(module.calls))
    accelbench(model, torch.ones(2))
    assert found == {0}


@pytest.mark.xla
def test_xla_fails_a_step_whose_graph_depends_on_its_number_and_keeps_a_table(run, sample):
    run(sample("xla_state"), "--accel=xla", fresh=True).passes(5)

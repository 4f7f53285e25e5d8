"""Undoing a model's counters and logs must not hide that they make the user's loop compile on every step."""

import pytest
import torch
from torch import nn

from pytest_accelbench import AccelError
from pytest_accelbench.measure.compile.warmup import WarmUp

pytestmark = pytest.mark.versions
compiled = pytest.mark.accel(compile="aot_eager")
counters_recompile = pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 makes a module's integer symbolic")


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
@counters_recompile
def test_a_counter_that_recompiles_fails_by_name_and_is_put_back(accelbench):
    model = Counting()
    with pytest.raises(AccelError, match=r"(?s)compile again on every step.*self\.calls.*in a tensor"):
        accelbench(model, torch.ones(2))
    assert model.calls == 0


@counters_recompile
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


class Scheduled(nn.Module):
    """Runs one operator, and as many more as `schedule` gives beside the counter's next value."""

    def __init__(self, count, schedule):
        super().__init__()
        self.count, self.schedule = count, schedule

    def forward(self, x):
        extra, self.count = self.schedule(self.count)
        for _ in range(1 + extra):
            x = x.sin()
        return x


@pytest.mark.parametrize(
    ("count", "schedule", "ops"),
    [
        pytest.param(0, lambda n: (3 * (n % 100 == 0), n + 1), 1, id="rare_work_in_the_first_step"),
        pytest.param(0, lambda n: (3 * (n % 2 == 0), n + 1), 4, id="every_other_step"),
        pytest.param(3, lambda n: (n, 0), 4, id="a_count_of_pending_work"),
        pytest.param(0, lambda n: (n, n + 1), 1, id="growing_work"),
    ],
)
def test_calls_start_at_the_second_step_only_if_the_first_is_the_exception(accelbench, count, schedule, ops):
    model = Scheduled(count, schedule)
    assert accelbench(model, torch.ones(2)).counts.ops == ops
    assert model.count == count


@compiled
@counters_recompile
def test_a_counter_still_goes_on_when_calls_start_at_the_second_step(accelbench):
    with pytest.raises(AccelError, match=r"every step.*self\.count"):
        accelbench(Scheduled(0, lambda n: (int(n == 0), n + 1)), torch.ones(2))


@pytest.mark.xla
def test_xla_fails_a_step_whose_graph_depends_on_its_number_and_keeps_a_table(run, sample):
    run(sample("xla_state"), "--accel=xla", fresh=True).passes(7)

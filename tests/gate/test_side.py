"""What a side gives the cases that it runs, and what it takes from them."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from pytest_accelbench.gate.protocol import Continue, RunGated
from pytest_accelbench.gate.worker.plain import Recorded
from pytest_accelbench.gate.worker.redirect import Roots
from pytest_accelbench.gate.worker.side import Side
from pytest_accelbench.measure.pipeline import Measured
from pytest_accelbench.measure.plan import FULL, Stage
from pytest_accelbench.measure.timing.sampling import CallInfo, SamplingConfig
from pytest_accelbench.results import Measurement, Tracked
from pytest_accelbench.workers.messages import Finished
from pytest_accelbench.workers.remote import Remote

INFO = CallInfo("", {}, {"ops": 3})


@pytest.fixture
def events():
    """What the side has sent to the gate, and done to its device."""
    return []


@pytest.fixture
def side(monkeypatch, tmp_path, events):
    """A side outside any child: it runs no tests, never forks, and is told to continue at once."""
    monkeypatch.setattr("pytest_accelbench.workers.remote.ForkServer", object)
    monkeypatch.setattr(Remote, "run_test", lambda *_: None)
    monkeypatch.setattr(Remote, "finished", lambda self, config, packed: packed)
    monkeypatch.setattr(Remote, "_ask_for_lease", lambda *_, **__: None)
    connection = SimpleNamespace(send=events.append, receive=lambda: Continue(sample_the_rest=False))
    side = Side(connection, SimpleNamespace(basetemp=tmp_path), Roots(*[str(tmp_path)] * 4), False)
    monkeypatch.setattr(side._loading, "take", lambda look: None)
    return side


def begin(side, **request):
    side.run_test(RunGated("test", None, **request), None)


def reach_the_benchmark(side, events, *, on_host=True, **sampling):
    device = SimpleNamespace(device_type="gpu", on_host=on_host, empty_cache=lambda: events.append("emptied"))
    side.note_device(device, None)
    coordination = side.coordination(None)
    return coordination.sampler([Recorded(1.0, INFO)], SamplingConfig(max_time=0, **sampling), coordination)


def finish(side):
    return side.finished(None, Finished("[]"))


def test_a_first_run_has_every_stage_but_the_hosts_speed(side):
    begin(side)
    assert side.plan() == FULL.without(Stage.HOST_SPEED)


def test_a_repeat_run_reuses_figures_and_checks_no_results(side):
    begin(side, known={"": INFO})
    assert side.plan().stages == {Stage.METER, Stage.TIME, Stage.PROFILE, Stage.STEADINESS}
    assert side.plan().earlier == {"": INFO}


@pytest.mark.parametrize(("known", "sent"), [({}, INFO), ({"": INFO}, replace(INFO, figures={}))])
def test_figures_are_sent_once(side, events, known, sent):
    begin(side, known=known)
    reach_the_benchmark(side, events)
    assert [message.info for message in events] == [{"": sent}]


@pytest.mark.parametrize(
    ("on_host", "known", "before"), [(False, {}, ["emptied"]), (False, {"": INFO}, []), (True, {}, [])]
)
def test_the_memory_that_checks_left_on_a_device_is_freed_before_the_side_waits(side, events, on_host, known, before):
    begin(side, known=known)
    reach_the_benchmark(side, events, on_host=on_host)
    assert events[:-1] == before


def test_a_tail_is_sampled_after_the_gate_lets_go(side, events):
    begin(side)
    (timing,) = reach_the_benchmark(side, events, singly=True)
    assert (len(timing.samples), timing.calls) == (1000, 1)


def compiled_in(seconds, **settings):
    return Measured(Measurement(compile_time=seconds), "", settings, [], "inductor")


def test_tracked_figures_and_cold_compile_times_are_sent_by_key(side):
    begin(side)
    cold = {"compile_cache": "cold"}
    measured = {"cold": compiled_in(2.0, **cold), "cached": compiled_in(None, **cold), "warm": compiled_in(1.0)}
    side.note_figures(measured, {"accuracy": Tracked(0.9)})
    assert finish(side).tracked == {
        "": {"accuracy": Tracked(0.9)},
        "cold": {"compile_time": Tracked(2.0, "lower")},
        "cached": {"compile_time": None},
    }


def test_a_test_sends_nothing_of_the_one_before(side):
    side.note_figures({}, {"accuracy": Tracked(0.9)})
    side.note_untimeable({"": "it waits for the host"})
    assert finish(side).untimeable == {"": "it waits for the host"}
    begin(side)
    assert (finish(side).tracked, finish(side).untimeable) == ({}, {})

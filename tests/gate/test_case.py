"""The state machine, and its table in the manual."""

import itertools
from pathlib import Path

import pytest

from pytest_accelbench.gate.case import (
    FIRST_RUN,
    Action,
    Depth,
    Outcome,
    Processes,
    RunMode,
    State,
    most_demanding,
    next_action,
)

OPEN = Action(State.OPEN)


def after(*rounds):
    action = FIRST_RUN
    for outcomes in rounds:
        action = next_action(action, outcomes)
    return action


@pytest.mark.parametrize("outcome", Outcome)
def test_the_manuals_table_is_what_happens(outcome):
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    (row,) = [line for line in page.splitlines() if line.startswith(f"| `{outcome.name}` |")]
    *_, state, processes, depth, lasts = (cell.strip(" `") for cell in row.split("|")[1:-1])
    action = next_action(OPEN, [outcome])
    assert (action.state.name, action.mode.processes.name, action.mode.depth.name) == (state, processes, depth)
    assert (action.lasting != RunMode()) == (lasts == "yes")


@pytest.mark.parametrize("state", State)
def test_a_case_that_calls_for_nothing_is_settled(state):
    assert next_action(Action(state), []).state is State.SETTLED


def test_a_case_that_cannot_be_compared_is_given_up_the_second_time_in_a_row():
    refused, timed = [Outcome.NOT_COMPARED], [Outcome.UNDECIDED]
    assert [after(*rounds).state for rounds in ([refused], [refused, refused], [refused, timed, refused])] == [
        State.RETRYING,
        State.SETTLED,
        State.RETRYING,
    ]


def test_several_outcomes_get_the_most_that_any_asks_for():
    assert after([Outcome.PAST_THRESHOLD, Outcome.TRACKED_MOVED]) == Action(
        State.SUSPECT, RunMode(Processes.FRESH, Depth.FULL)
    )


def test_a_full_run_that_was_asked_for_once_is_followed_by_repeats():
    assert after([Outcome.COUNT_WORSE_ONCE], [Outcome.UNDECIDED]) == OPEN


@pytest.mark.parametrize(("first", "second"), list(itertools.product(Outcome, repeat=2)))
def test_a_lasting_mode_is_never_given_up(first, second):
    lasting, later = after([first]).lasting, after([first], [second], [Outcome.UNDECIDED]).mode
    assert later | lasting == later


@pytest.mark.parametrize("outcome", Outcome)
def test_a_run_that_will_be_reported_makes_the_checks(outcome):
    action = next_action(OPEN, [outcome])
    assert action.state is not State.UNSEEN or action.mode.depth >= Depth.FULL


def test_the_cases_of_a_test_share_the_most_demanding_run():
    cases = after([Outcome.SERVERS_SPENT]), after([Outcome.PAST_THRESHOLD]), after([])
    assert most_demanding(cases) == Action(State.SUSPECT, RunMode(Processes.NEW_SERVERS))

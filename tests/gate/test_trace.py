import logging

import pytest
from simulated_machine import Case, Machine

from pytest_accelbench.errors import CannotCompare
from pytest_accelbench.gate.trace import tracing


def test_the_trace_has_messages_slices_and_states(simple, tmp_path):
    (tmp_path / "trace").write_text("earlier\n")
    simple.gate(f"--accel-debug={tmp_path / 'trace'}").passes(1)
    text = (tmp_path / "trace").read_text()
    assert text.startswith("earlier\n")
    for phrase in (
        "to the base: RunGated(",
        "from the head: SliceTimed(median=0.1",
        "[a]: UNDECIDED -> OPEN",
        "-> SETTLED",
    ):
        assert phrase in text


def test_the_projects_own_log_level_does_not_turn_it_on(caplog):
    with caplog.at_level(logging.DEBUG):
        Machine({"a": Case()}).gate()
    assert not caplog.records


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    with (
        pytest.raises(CannotCompare, match=r"--accel-debug: .*absent.* cannot be written"),
        tracing(f"{tmp_path}/absent/x"),
    ):
        pass


def test_it_is_refused_without_the_gate(run):
    run(None, "--accel-debug=trace").refuses("--accel-debug does nothing without --accel-gate")

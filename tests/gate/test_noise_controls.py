"""What the gate does to keep noise out, as the two sides see it."""

import json
import sys

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture
def spied(project, tmp_path, monkeypatch):
    """Run a gate, and return what was noted at each change of a side's cores."""
    for name in ("PYTHONHASHSEED", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"):
        monkeypatch.delenv(name, raising=False)

    def gate():
        project.sample("spy", "conftest.py", FOLDER=str(tmp_path))
        project.tests()
        for side in ("base", "head"):
            project.commit()
            project.costs(a=2, b=2, c=2, d=2)
            project.write("lib.py", (project.path / "lib.py").read_text() + f"SIDE = {side!r}")
        project.gate(fresh=True).passes(4)
        return [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]

    return gate


@pytest.fixture
def log(spied, once):
    return once("log", spied)


@pytest.fixture
def turns(log):
    """What the two sides noted as they moved to a core. Each move is followed by a release."""
    turns = list(zip(log[::4], log[2::4], strict=True))
    assert len(turns) >= 48
    return turns


@linux_only
def test_the_sides_take_turns_in_either_order(turns):
    assert {(first["side"], second["side"]) for first, second in turns} == {("base", "head"), ("head", "base")}


@linux_only
def test_the_idle_side_is_stopped(log):
    assert {each["stopped"] for each in log} == {True}


@linux_only
def test_both_sides_start_a_slice_on_one_core_which_changes(turns):
    assert all(first["cores"] == second["cores"] and len(first["cores"]) == 1 for first, second in turns)
    assert len({first["cores"][0] for first, _ in turns}) > 1


@linux_only
def test_a_side_does_not_stay_pinned(log):
    assert {tuple(each["cores"]) for each in log[1::2]} == {(0, 1, 2, 3)}


@linux_only
def test_both_sides_have_one_hash_seed(turns):
    assert all(first["hash"] == second["hash"] for first, second in turns)


@linux_only
def test_a_pair_serves_all_the_tests_of_its_round(log):
    assert len({each["pid"] for each in log}) == 6


@linux_only
def test_the_allocators_thresholds_are_fixed(log):
    assert {tuple(each["allocator"]) for each in log} == {(str(32 * 2**20), str(2**30))}


@linux_only
def test_the_users_own_hash_seed_and_allocator_settings_win(spied, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    assert len({(each["hash"], each["allocator"][0]) for each in spied() if each["allocator"][0] == "65536"}) == 1


def test_whole_processes_alternate_on_a_device_that_one_process_holds(project, tmp_path):
    project.sample("exclusive_chip", "conftest.py", LOCK=str(tmp_path / "chip"))
    project.sample("accelbench_ops")
    project.costs(same=1, slower=1)
    project.commit()
    project.costs(same=1, slower=2, added=1)
    ran = project.gate("--accel=chip")
    assert list(ran.verdicts.values()) == ["regressed", "unchanged", "new"], ran.output
    ran.fails("test_op[chip-fwd-fp32-eager-slower]", "regressed +100.0%", "over 3 process pairs")

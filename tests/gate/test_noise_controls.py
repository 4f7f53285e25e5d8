"""What the gate does to keep noise out, as the two sides see it."""

import json
import sys

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

# Every slice starts by moving to a core, so that call is where a side notes what it sees.
SPY = """
    import json, os, pathlib, threading, time, lib
    FOLDER = pathlib.Path({folder!r})

    def pytest_runtest_setup():
        (FOLDER / lib.SIDE).write_text(str(os.getpid()))

    def other_is_stopped():
        other = (FOLDER / ("head" if lib.SIDE == "base" else "base")).read_text()
        deadline = time.monotonic() + 30  # A signal takes a moment.
        while time.monotonic() < deadline:
            if pathlib.Path(f"/proc/{{other}}/stat").read_text().rpartition(")")[2].split()[0] == "T":
                return True
        return False

    def set_affinity(thread, cores):
        if thread == threading.get_native_id():
            seen = dict(side=lib.SIDE, pid=os.getpid(), cores=sorted(cores), hash=hash("text"), stopped=other_is_stopped())
            seen["allocator"] = [os.environ.get(f"MALLOC_{{name}}_THRESHOLD_") for name in ("MMAP", "TRIM")]
            with open(FOLDER / "log", "a") as log:
                print(json.dumps(seen), file=log)

    os.sched_getaffinity, os.sched_setaffinity = lambda thread: {{0, 1, 2, 3}}, set_affinity
"""


@pytest.fixture
def spied(project, tmp_path, monkeypatch):
    """Run a gate, and return what was noted at each change of a side's cores."""
    for name in ("PYTHONHASHSEED", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"):
        monkeypatch.delenv(name, raising=False)

    def gate():
        project.write("conftest.py", SPY.format(folder=str(tmp_path)))
        project.tests()
        for side in ("base", "head"):
            project.commit()
            project.costs(a=2, b=2, c=2, d=2)
            project.write("lib.py", (project.path / "lib.py").read_text() + f"SIDE = {side!r}")
        project.gate(fresh=True).passes(4)
        return [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]

    return gate


@linux_only
def test_the_sides_take_turns_on_equal_terms(spied):
    log = spied()
    moves, releases = log[::2], log[1::2]
    coordination = list(zip(moves[::2], moves[1::2], strict=True))
    assert len(coordination) >= 48
    assert {(first["side"], second["side"]) for first, second in coordination} == {("base", "head"), ("head", "base")}
    assert all(each["stopped"] for each in log)

    assert all(first["cores"] == second["cores"] and len(first["cores"]) == 1 for first, second in coordination)
    assert len({first["cores"][0] for first, _ in coordination}) > 1
    assert all(each["cores"] == [0, 1, 2, 3] for each in releases)

    assert all(first["hash"] == second["hash"] for first, second in coordination)
    assert len({each["pid"] for each in log}) == 6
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

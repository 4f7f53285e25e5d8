"""Neither side reads the other's files: not through a variable, an absolute path or a cache."""

import os
import time

import pytest
from two_trees import two_trees, write

from pytest_accelbench.errors import CannotCompare
from pytest_accelbench.gate.checkout.launching import Selection, launches
from pytest_accelbench.gate.checkout.provenance import Provenance
from pytest_accelbench.gate.protocol import BASE, HEAD, Loaded
from pytest_accelbench.options import options_of
from pytest_accelbench.workers.group import Launch


@pytest.fixture
def changes(tmp_path):
    files = {"lib.py": "old", "settings.txt": "old", "same.txt": "same"}
    changed = {"lib.py": "new", "settings.txt": "newer"}
    return two_trees(tmp_path / "with a space", files, changed, ["env/pyvenv.cfg", "out/earlier"])


@pytest.fixture
def environments(changes, pytestconfig):
    def of(**variables):
        head = changes.head.path
        selection = Selection(Launch([], head, variables, options_of(pytestconfig)), head, head)
        with launches(changes.base, changes.head, selection) as both:
            return both[BASE].environment, both[HEAD].environment

    return of


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PWD", "{tree}"),
        ("PATH", "/usr/bin:{tree}/bin:{head}/env/bin"),
        ("PYTHONPATH", "{tree}/src"),
        ("CFLAGS", "-O2 -I{tree}/include --config={tree}/a.cfg"),
        ("DATABASE", "sqlite:///{tree}/a.db"),
        ("PREFIX", "{tree}/"),
        ("SIBLING", "{head}-2/data"),
        ("ELSEWHERE", "/mnt{head}"),
        ("SERVER", "http:/{head}"),
        ("HF_HOME", "{head}/downloads"),
    ],
)
def test_a_variable_points_into_the_sides_own_tree(changes, environments, name, value):
    base, head = (value.format(tree=tree.path, head=changes.head.path) for tree in (changes.base, changes.head))
    assert [each[name] for each in environments(**{name: head})] == [base, head]


def test_a_relative_python_path_may_lead_out_of_the_tree(changes, environments):
    base, _ = environments(PYTHONPATH="src:../other")
    assert base["PYTHONPATH"] == f"{changes.base.path}/src:{changes.head.path}/../other"


def test_the_base_can_write_to_an_ignored_folder_that_a_variable_names(changes, environments):
    base, _ = environments(LOG=f"{changes.head.path}/out/log")
    assert os.listdir(os.path.dirname(base["LOG"])) == []


def test_the_environments_are_of_one_size(changes, environments):
    both = environments(PWD=str(changes.head.path))
    assert len({(len(each), sum(len(name + value) for name, value in each.items())) for each in both}) == 1
    assert len({each["TMPDIR"] for each in both}) == 2


@pytest.fixture
def report(changes):
    """Have each side report how it used a file, in a run that began a minute ago."""

    def both(file, base, head):
        provenance = Provenance(changes, changes.head.path, started=time.time() - 60)
        provenance.stop_watching()
        for side, kinds in ((BASE, base), (HEAD, head)):
            provenance.add(side, Loaded(**dict.fromkeys(kinds.split(), frozenset({str(file)}))))
        provenance.check(after_tests=True)
        return "allowed"

    return both


@pytest.mark.parametrize(
    ("base", "head"), [("read", "written"), ("written", "read"), ("read", "read"), ("found", "found")]
)
def test_reading_what_the_other_side_may_have_written_is_refused(report, tmp_path, base, head):
    write(tmp_path, {"plan": "made"})
    with pytest.raises(CannotCompare, match="plan, which was written during this run"):
        report(tmp_path / "plan", base, head)


def test_a_shared_file_is_refused_even_if_it_has_been_deleted(report, tmp_path):
    with pytest.raises(CannotCompare, match="written during this run"):
        report(tmp_path / "plan", "written read", "written read")


@pytest.mark.parametrize(("base", "head"), [("written found", "written found"), ("written read", "")])
def test_a_log_and_one_sides_own_file_are_allowed(report, tmp_path, base, head):
    write(tmp_path, {"file": "made"})
    assert report(tmp_path / "file", base, head) == "allowed"


def test_an_input_from_before_the_run_is_allowed(report, tmp_path):
    write(tmp_path, {"data": "rows"})
    os.utime(tmp_path / "data", (time.time() - 120,) * 2)
    assert report(tmp_path / "data", "read", "read") == "allowed"


@pytest.mark.parametrize("name", ["hub/model.bin", "torchinductor_user/kernel.so", "__pycache__/a.pyc"])
def test_downloads_kernels_and_bytecode_are_allowed(report, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    write(tmp_path, {name: "made"})
    assert report(tmp_path / name, "read", "written read") == "allowed"


def test_the_base_may_read_only_unchanged_files_of_the_working_tree(report, changes):
    assert report(changes.head.path / "same.txt", "read", "") == "allowed"
    with pytest.raises(CannotCompare, match=r"The base side read .*settings\.txt from the other tree"):
        report(changes.head.path / "settings.txt", "read", "")


def test_a_cache_that_the_gates_own_collection_fills_is_refused(simple, tmp_path):
    conftest = f"""
        import pathlib
        plan = pathlib.Path({str(tmp_path / "plan")!r})
        plan.exists() or plan.write_text("made")
        plan.read_text()
    """
    simple.write("conftest.py", conftest)
    simple.commit()
    simple.costs(a=2)
    simple.gate().refuses("plan, which was written during this run")

"""A commit's files, from clones that do not simply have them all."""

import os
from pathlib import Path

import pytest
from two_trees import two_trees

from pytest_accelbench.errors import CannotCompare
from pytest_accelbench.gate.checkout.provenance import Provenance
from pytest_accelbench.gate.checkout.space import place_for_tree, temporary_space
from pytest_accelbench.gate.checkout.trees import against, checked_out
from pytest_accelbench.gate.protocol import BASE, Loaded


def test_a_blobless_clone_fetches_once(project, tmp_path):
    for version in (1, 2):
        for number in range(5):
            project.write(f"file{number}.py", f"VALUE = {version, number}")
        project.commit()
    project.git("config", "uploadpack.allowFilter", "true")
    clone = tmp_path / "clone"
    project.git("clone", "-q", "--filter=blob:none", project.path.as_uri(), clone)
    before = set(clone.glob(".git/objects/pack/*.pack"))
    with checked_out(clone, "HEAD~1") as base:
        assert (base.path / "file4.py").read_text() == "VALUE = (1, 4)"
    assert len(set(clone.glob(".git/objects/pack/*.pack")) - before) == 1


@pytest.fixture
def with_submodule(simple, tmp_path):
    simple.git("init", "-q", cwd=tmp_path)
    (tmp_path / "kernel.py").write_text("")
    simple.git("add", "-A", cwd=tmp_path)
    simple.git("commit", "-qm", "Start", cwd=tmp_path)
    simple.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", tmp_path.as_uri(), "old")
    simple.commit()
    return simple


def test_a_submodule_is_found_where_it_has_moved_to(with_submodule):
    for change in (("status",), ("mv", "old", "new")):
        with_submodule.git(*change)
        with checked_out(with_submodule.path, "HEAD") as base:
            assert ("old/kernel.py" in base.files, base.absent) == (True, ())


def test_a_submodule_that_is_gone_is_named(with_submodule):
    with_submodule.git("submodule", "deinit", "-q", "old")
    with checked_out(with_submodule.path, "HEAD") as base:
        assert ("old/kernel.py" in base.files, base.absent) == (False, ())  # It is empty on both sides.
    with_submodule.git("rm", "-q", "old")
    ran = with_submodule.gate().passes(1)
    assert ran.prose.count("no longer has these submodules: old") == 2  # At the start, and with the verdicts.


def test_a_submodule_without_the_commit_is_told_what_to_fetch(with_submodule):
    with_submodule.git("update-index", "--cacheinfo", f"160000,{'1' * 40},old")
    with_submodule.git("commit", "-qm", "Pin another commit")
    with pytest.raises(CannotCompare, match="git -C old fetch"), checked_out(with_submodule.path, "HEAD"):
        pass


def test_a_base_that_looks_into_a_submodule_that_is_gone_is_refused(tmp_path):
    changes = two_trees(tmp_path, {"lib.py": ""}, {}, absent=("old",))
    provenance = Provenance(changes, changes.head.path)
    provenance.stop_watching()
    provenance.add(BASE, Loaded(missed=frozenset({"old/conftest.py"})))
    with pytest.raises(CannotCompare, match="looked for old/kernel, but its submodule old is empty"):
        provenance.add(BASE, Loaded(not_found=frozenset({"old/kernel"})))


@pytest.fixture
def shallow_clone(project, tmp_path):
    """`feature` leaves main at "true base". Later, main merges a short branch from the commit before that."""
    for number in range(8):
        project.commit(f"older {number}")
    project.git("checkout", "-qb", "old")
    project.commit()
    project.git("checkout", "-q", "main")
    project.commit("true base")
    project.git("tag", "true-base")
    project.git("branch", "feature")
    for _ in range(4):
        project.commit()
    project.git("merge", "-q", "--no-edit", "old")
    project.git("checkout", "-q", "feature")
    project.commit("feature")

    def clone(depth):
        project.git("clone", "-q", f"--depth={depth}", "--no-single-branch", project.path.as_uri(), tmp_path / "clone")
        return tmp_path / "clone"

    return clone


def test_a_shallow_clone_that_may_hide_a_later_merge_base_is_refused(shallow_clone):
    clone = shallow_clone(3)
    with (
        pytest.raises(CannotCompare, match=r"too shallow.*git fetch --unshallow"),
        against("origin/main", clone, clone),
    ):
        pass


@pytest.mark.parametrize(("depth", "ref"), [(6, "origin/main"), (2, "HEAD~")])
def test_a_shallow_clone_that_has_the_merge_base_will_do(project, shallow_clone, depth, ref):
    clone = shallow_clone(depth)
    assert (clone / ".git/shallow").exists()
    with against(ref, clone, clone) as trees:
        assert trees.base.label[:10] == project.git("rev-parse", "true-base").decode()[:10]


def test_a_copy_is_as_deep_and_as_long_as_the_working_tree(tmp_path):
    like = Path(tmp_path, "home", "runner", "work", "a long name for a project", "project")
    with place_for_tree(like) as tree:
        assert (tree.name, len(tree.parts), len(str(tree))) == (like.name, len(like.parts), len(str(like)))


@pytest.mark.parametrize("error", [CannotCompare("The base side never got to its tests"), OSError("It broke")])
def test_a_failure_is_put_down_to_a_full_temporary_folder_only_if_it_is_full(monkeypatch, error):
    with pytest.raises(type(error), match=str(error)), temporary_space():
        raise error
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result((4096, 4096, 100, 0, 0, 0, 0, 0, 0, 255)))
    with pytest.raises(CannotCompare, match=r"is full.*set TMPDIR"), temporary_space():
        raise error

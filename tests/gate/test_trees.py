"""A commit's files, from clones that do not simply have them all."""

import pytest

from pytest_accelbench.errors import CannotCompare
from pytest_accelbench.gate.checkout.trees import checked_out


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

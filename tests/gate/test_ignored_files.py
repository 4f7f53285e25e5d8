"""Git-ignored files that only the working tree has, and whatever is built at run time."""

import glob
import os
import sys
import time

import pytest
from two_trees import two_trees

from pytest_accelbench.errors import CannotCompare
from pytest_accelbench.gate.checkout.ignored import IgnoredFiles
from pytest_accelbench.gate.checkout.provenance import FilesCopied, Provenance
from pytest_accelbench.gate.protocol import BASE, HEAD, Loaded

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which files are opened")
FILES = dict.fromkeys(("pkg/__init__.py", "pkg/core.py", "pkg/unused.py", "tools/generate.py", "schemas/op.json"), "")
IMPORTED = {"pkg/__init__.py", "pkg/core.py"}
EXTENSION = "pkg/_C.cpython-311.so"


@on_linux
def test_the_base_is_given_what_the_working_tree_uses(project):
    ignored = "_version.py", "data/rows.bin", "flag", "listed/one.bin"
    for name in ignored:
        project.write(name, "")
    project.write(".git/info/exclude", "\n".join(ignored))
    project.write("conftest.py", "import _version")
    project.costs(a=1)
    project.sample("ignored_data")
    project.commit()
    project.costs(a=2)
    ran = project.gate(fresh=True)
    assert ran.verdicts == {"test_skips_without_its_data": "regressed", "test_only_looks": "unchanged"}, ran.output
    assert f"copied to the base (their sources are unchanged): {', '.join(ignored)}" in ran.prose


@on_linux
def test_a_folder_that_a_test_lists_is_copied_and_one_that_collection_lists_is_not(tmp_path):
    changes = two_trees(tmp_path, FILES, {}, ["listed/one.bin", "unused/two.bin"])
    provenance = Provenance(changes, changes.head.path)
    os.listdir(changes.head.path / "unused")
    provenance.note_opens()
    glob.glob(f"{changes.head.path}/listed/*")
    provenance.note_opens(after_tests=True)
    with pytest.raises(FilesCopied):
        provenance.check()
    provenance.stop_watching()
    assert provenance.copied == ["listed/one.bin"]


@pytest.mark.parametrize(
    ("ignored", "changed"),
    [
        (EXTENSION, "pkg/core.py"),
        (EXTENSION, "pkg/unused.py"),
        (EXTENSION, "pkg/core.pyi"),
        (EXTENSION, "README.md"),
        (EXTENSION, "docs/conf.py"),
        (EXTENSION, ".github/workflows/ci.yml"),
        (EXTENSION, "tests/test_core.py"),
        (EXTENSION, "gate.html"),
        ("pkg/_version.py", "setup.py"),
        ("pkg/table.py", "pkg/core.py"),
        ("weights.bin", "tests/conftest.py"),
    ],
)
def test_a_file_is_copied_after_a_change_that_cannot_have_built_it(tmp_path, ignored, changed):
    changes = two_trees(tmp_path, FILES, {changed: "changed"}, [ignored])
    assert IgnoredFiles(changes).copy({ignored}, IMPORTED, lambda name: True)
    assert (changes.base.path / ignored).read_text() == "built"


@pytest.mark.parametrize(
    ("ignored", "changed"),
    [
        (EXTENSION, "csrc/kernel.h"),
        (EXTENSION, "pkg/csrc/kernel.cpp"),
        (EXTENSION, "setup.py"),
        (EXTENSION, "tools/generate.py"),
        (EXTENSION, "schemas/op.json"),
        (EXTENSION, ".cargo/config.toml"),
        (EXTENSION, "pkg/BUILD"),
        ("pkg/unused.cpython-311.so", "pkg/unused.py"),
        ("pkg/schema_pb2.py", "schema.proto"),
        ("pkg/table.py", "tools/generate.py"),
        ("pkg/table.py", "pkg/unused.py"),
        ("weights.bin", "csrc/kernel.h"),
    ],
)
def test_a_file_is_refused_after_any_other_change(tmp_path, ignored, changed):
    changes = two_trees(tmp_path, FILES, {changed: "changed"}, [ignored])
    with pytest.raises(CannotCompare, match=f"{ignored} .may have been built from {changed}.*--accel-gate-setup"):
        IgnoredFiles(changes).copy({ignored}, IMPORTED, lambda name: True)
    assert not (changes.base.path / ignored).exists()


def test_a_deleted_module_has_built_nothing(tmp_path):
    changes = two_trees(tmp_path, FILES, {"pkg/unused.py": None}, ["weights.bin"])
    assert IgnoredFiles(changes).copy({"weights.bin"}, IMPORTED, lambda name: True)


def test_a_directory_of_the_users_is_not_written_to(tmp_path):
    changes = two_trees(tmp_path, FILES, {}, ["pkg/_version.py"], is_ours=False)
    with pytest.raises(CannotCompare, match="does not write to your own directory"):
        IgnoredFiles(changes).copy({"pkg/_version.py"}, IMPORTED, lambda name: True)


def test_what_the_run_or_pytest_wrote_is_not_copied(tmp_path):
    names = ["written.bin", ".pytest_cache/v/cache/lastfailed"]
    changes = two_trees(tmp_path, FILES, {}, names)
    os.utime(changes.head.path / "written.bin", (time.time() + 60,) * 2)
    assert not IgnoredFiles(changes).copy(names, IMPORTED, lambda name: True)


def test_a_module_that_comes_with_the_change_is_refused_only_once_the_base_looks_for_it(tmp_path):
    changes = two_trees(tmp_path, FILES, {"csrc/kernel.c": ""}, [EXTENSION])
    provenance = Provenance(changes, changes.head.path)
    provenance.stop_watching()
    provenance.add(HEAD, Loaded(own={EXTENSION: "pkg._C"}))
    provenance.add(BASE, Loaded(not_found=frozenset({"pandas"})))
    provenance.check()
    provenance.add(BASE, Loaded(not_found=frozenset({"pkg/_C"})))
    with pytest.raises(CannotCompare, match="csrc/kernel"):
        provenance.check()


def test_what_is_built_at_run_time_stays_with_its_side(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    monkeypatch.setenv("TAGS", str(tmp_path / "tags"))
    project.sample("builds_at_run_time")
    project.costs(a=1)
    project.commit()
    project.costs(a=2)
    (project.path / ".lib").mkdir()  # In the home folder, which pytester has moved here.
    ran = project.gate()
    assert list(ran.verdicts.values()) == ["regressed"] * 5, ran.output
    assert len(set((tmp_path / "tags").read_text().split())) == 2

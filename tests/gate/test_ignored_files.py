"""Git-ignored files that only the working tree has, and whatever is built at run time."""

import sys

import pytest

from pytest_accelbench.errors import CannotCompare
from pytest_accelbench.gate.checkout.changes import Changes
from pytest_accelbench.gate.checkout.ignored import IgnoredFiles
from pytest_accelbench.gate.checkout.trees import Tree


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which files are opened")
def test_what_the_change_cannot_have_made_is_lent(project):
    project.write(".gitignore", "_version.py\ndata/\nlisted/\nflag\n_new.py\nstdout\nstderr\nrunpytest*")
    project.write("_version.py", "version = '1.0'")
    project.write("data/rows.bin", "rows")
    project.write("listed/one.bin", "")
    project.write("flag", "")
    project.write("conftest.py", "import _version")
    project.costs(a=1)
    project.tests(
        more="""
        def test_skips_without_its_data(benchmark):
            import os, subprocess
            if subprocess.run(["cat", "data/rows.bin"], capture_output=True).returncode: pytest.skip("no data")
            benchmark(lib.work, "a")
        def test_only_looks(benchmark):
            import glob, os
            costs = [0.001] * (1 + len(glob.glob("listed/*")) + os.path.exists("flag"))
            benchmark(lambda: scripted.spend(sum(costs)))
    """
    )
    project.commit()
    project.costs(a=2)
    project.write("_new.c", "int added;")
    project.write("_new.py", "")
    project.write("conftest.py", "import _version, _new")
    ran = project.gate(fresh=True)
    assert ran.verdicts == {
        "test_op[a]": "regressed",
        "test_skips_without_its_data": "regressed",
        "test_only_looks": "unchanged",
    }, ran.output
    assert (
        "git-ignored files copied to the base (their sources are unchanged): _version.py, data/rows.bin, flag, listed/one.bin"
        in ran.prose
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which files are opened")
def test_a_listed_folder_is_lent_where_the_processes_alternate(project):
    conftest = """
        from pytest_accelbench.backends.cpu import CpuBackend
        def pytest_accel_backends():
            chip = CpuBackend("chip")
            chip.device_type, chip.exclusive = "cpu", True
            return [chip]
    """
    source = """
        import glob, pytest, scripted
        @pytest.mark.benchmark(timer=scripted.clock)
        def test_only_looks(accelbench):
            cost = 0.001 * (1 + len(glob.glob("listed/*")))
            accelbench(lambda: scripted.spend(cost))
    """
    project.write(".gitignore", "listed/\nunused/\nstdout\nstderr\nrunpytest*")
    project.write("listed/one.bin", "")
    project.write("unused/two.bin", "")
    project.write("conftest.py", conftest)
    project.write("test_it.py", source)
    project.commit()
    ran = project.gate("--accel=chip", fresh=True)
    assert list(ran.verdicts.values()) == ["unchanged"], ran.output
    assert "are unchanged): listed/one.bin" in ran.prose
    assert "two.bin" not in ran.output


@pytest.mark.parametrize(
    ("ignored", "changed", "copied"),
    [
        ("pkg/_C.cpython-311.so", "pkg/core.py", True),
        ("pkg/_C.cpython-311.so", "pkg/unused.py", True),
        ("pkg/_C.cpython-311.so", "README.md", True),
        ("pkg/_C.cpython-311.so", "csrc/kernel.h", False),
        ("pkg/_C.cpython-311.so", "setup.py", False),
        ("pkg/_version.py", "setup.py", True),
        ("pkg/schema_pb2.py", "schema.proto", False),
        ("pkg/table.py", "tools/generate.py", False),
        ("pkg/table.py", "tools/rules.py", False),
        ("pkg/table.py", "schemas/op.json", False),
        ("pkg/table.py", "pkg/unused.py", True),
        ("weights.bin", "csrc/kernel.h", True),
    ],
)
def test_what_may_have_made_a_file(tmp_path, ignored, changed, copied):
    files = {
        "pkg/core.py": "from . import _C, _version, schema_pb2, table\nopen('weights.bin')",
        "tools/generate.py": "import rules\nglob('schemas/*')\nopen('pkg/table.py', 'w')",
        "setup.py": "Extension('pkg._C')",
    }
    files.setdefault(changed, "")
    for side, more in (("base", {}), ("head", {changed: files[changed] + "\n# changed", ignored: "built"})):
        for name, text in {**files, **more}.items():
            (tmp_path / side / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / side / name).write_text(text)
    base, head = (Tree(tmp_path / side, side, frozenset(files), is_ours=side == "base") for side in ("base", "head"))
    ignored_files = IgnoredFiles(Changes(base, head))
    if copied:
        assert ignored_files.copy({ignored}, {"pkg/core.py"})
    else:
        with pytest.raises(CannotCompare, match=f"made from {changed}.*--accel-gate-setup"):
            ignored_files.copy({ignored}, {"pkg/core.py"})
    assert (base.path / ignored).exists() == copied


BUILDS = """
    import os, pathlib, tempfile, pytest, scripted, lib
    FOLDERS = {
        "temporary": tempfile.gettempdir(),
        "home": os.path.expanduser("~/.cache"),
        "dot_folder": os.path.expanduser("~/.lib"),
        "extensions": os.environ["TORCH_EXTENSIONS_DIR"],
        "in_place": pathlib.Path(__file__).parent / ".built",
    }
    @pytest.mark.benchmark(timer=scripted.clock)
    @pytest.mark.parametrize("where", FOLDERS)
    def test_built(benchmark, where):
        cached = pathlib.Path(FOLDERS[where], "kernel")
        if not cached.exists():
            cached.parent.mkdir(parents=True, exist_ok=True)
            cached.write_text(str(lib.COSTS["a"]))
        cost = float(cached.read_text())
        benchmark(lambda: scripted.spend(cost))
    def test_tag(benchmark):
        with open(os.environ["TAGS"], "a") as tags: print(os.environ["TORCH_COMPILE_CACHE_KEY_TAG"], file=tags)
        pytest.skip()
"""


def test_what_is_built_at_run_time_stays_with_its_side(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    monkeypatch.setenv("TAGS", str(tmp_path / "tags"))
    project.write("test_it.py", BUILDS)
    project.costs(a=1)
    project.commit()
    project.costs(a=2)
    (project.path / ".lib").mkdir()  # In the home folder, which pytester has moved here.
    ran = project.gate()
    assert list(ran.verdicts.values()) == ["regressed"] * 5, ran.output
    assert len(set((tmp_path / "tags").read_text().split())) == 2

"""The base side runs the base's code, or the gate refuses."""

import os
import shutil
import site
import subprocess
import sys

import pytest

import pytest_accelbench

FINDER = """
import importlib.util, sys
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "lib" else None
sys.meta_path.append(Finder)
"""
SUBPROCESS = """
import os, subprocess, sys, pytest, scripted
@pytest.mark.benchmark(timer=scripted.clock)
def test_subprocess(benchmark, monkeypatch):
    if {made_up}:
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(os.environ["PYTHONPATH"].split(os.pathsep)[1:]))
    cost = float(subprocess.check_output([sys.executable, "-c", "import lib; print(lib.COSTS['a'])"]))
    benchmark(lambda: scripted.spend(cost))
"""


@pytest.fixture
def elsewhere(tmp_path_factory, monkeypatch):
    """A directory on the path, outside the project, as site-packages is."""
    path = tmp_path_factory.mktemp("site")
    monkeypatch.setenv("PYTHONPATH", str(path), prepend=os.pathsep)
    return path


@pytest.fixture
def src_layout(project):
    project.costs("python/src/lib/__init__.py", a=1)
    project.tests("python/tests/test_ops.py")
    project.write("python/pytest.ini", "[pytest]")
    project.commit()
    project.costs("python/src/lib/__init__.py", a=2)
    return project.path / "python"


@pytest.mark.parametrize("install", ["path", "finder", "links", "variable"])
def test_an_editable_src_layout_below_the_top(project, src_layout, elsewhere, monkeypatch, install):
    source = src_layout / "src"
    if install == "variable":
        monkeypatch.setenv("PYTHONPATH", "src", prepend=os.pathsep)
    elif install == "links":
        (elsewhere / "lib").mkdir()
        (elsewhere / "lib/__init__.py").symlink_to(source / "lib/__init__.py")
    else:
        code = (
            FINDER.format(str(source / "lib/__init__.py"))
            if install == "finder"
            else f"import sys; sys.path.append({str(source)!r})"
        )
        (elsewhere / "sitecustomize.py").write_text(code)
    project.write("python/tests/test_subprocess.py", SUBPROCESS.format(made_up=install != "variable"))
    project.git("add", "python/tests")
    project.git("commit", "-qm", "Add a test")
    ran = project.gate(fresh=True, cwd=src_layout)
    ran.fails("test_op[a]", "regressed +100.0%").fails("test_subprocess", "regressed +100.0%")


def test_a_python_that_cannot_be_redirected_is_not_compared(simple):
    simple.tests(
        more="""
        def test_isolated(benchmark):
            __import__("subprocess").run([sys.executable, "-X", "utf8", "-I", "-c", "pass"])
            benchmark(lib.work, "a")
    """
    )
    simple.commit()
    assert simple.gate().passes(2).verdicts == {"test_isolated": "incomparable", "test_op[a]": "unchanged"}


@pytest.mark.parametrize(
    ("source", "installed"),
    [
        ("python/src/lib/__init__.py", "lib/__init__.py"),
        ("source/__init__.py", "lib/__init__.py"),
        ("x/main.py", "lib.py"),
    ],
)
def test_one_installed_copy_for_both_sides_is_refused(project, elsewhere, source, installed):
    project.costs(source, a=1)
    project.tests()
    project.commit()
    project.costs(source, a=2)
    (elsewhere / installed).parent.mkdir(exist_ok=True)
    shutil.copy(project.path / source, elsewhere / installed)
    project.gate(fresh=True).refuses("Both sides imported lib from", f"the change to {source}", "pip install -e")


def test_an_installed_copy_is_seen_from_tests_inside_the_package_in_a_worker_that_never_exits(project, elsewhere):
    project.costs("src/lib/__init__.py", a=1)
    source = """
        import subprocess, sys
        def test_a(benchmark):
            subprocess.run([sys.executable, "-c", "import lib, os; os._exit(0)"], check=True)
            benchmark(int)
    """
    project.write("src/lib/tests/test_it.py", source)
    project.commit()
    project.costs("src/lib/__init__.py", a=2)
    shutil.copytree(project.path / "src/lib", elsewhere / "lib")
    project.gate(fresh=True).refuses("Both sides imported lib from")


def test_a_vendored_library_is_no_installed_copy(project, elsewhere):
    project.write("lib/__init__.py", "from .vendored import *")
    project.costs("lib/vendored.py", a=1)
    project.tests(more="import vendored")
    project.commit()
    shutil.copy(project.path / "lib/vendored.py", elsewhere)
    project.costs("lib/vendored.py", a=2)
    project.gate(fresh=True).fails("test_op[a]", "regressed +100.0%")


def test_a_module_forced_in_from_the_other_tree_is_refused(simple):
    loader = f"""
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location("lib", {str(simple.path / "lib.py")!r})
        sys.modules["lib"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["lib"])
    """
    simple.write("conftest.py", loader)
    simple.commit()
    simple.gate().refuses("The base side imported lib from the other tree")


def test_a_directory_works_without_git(simple, tmp_path):
    shutil.rmtree(simple.path / ".git")
    shutil.copytree(simple.path, tmp_path / "old tree")
    simple.costs(a=2)
    simple.gate(ref=tmp_path / "old tree").fails("test_op[a]", "regressed +100.0%")
    simple.gate().refuses("'main' is not a directory", "no git history")
    (tmp_path / "another project").mkdir()
    (tmp_path / "another project/main.py").touch()
    simple.gate(ref=tmp_path / "another project").refuses("is no copy of")


def test_the_setup_command_builds_the_base(project):
    project.write(".git/info/exclude", "lib.py")
    project.costs("lib.in", a=1)
    project.tests()
    project.commit()
    project.costs(a=2)
    project.costs("lib.in", a=2)
    project.gate().refuses("lib.py (may have been built from lib.in, which has changed)", "--accel-gate-setup")
    project.gate("--accel-gate-setup=cp lib.in lib.py").fails("test_op[a]", "regressed +100.0%")
    project.gate("--accel-gate-setup=echo no compiler; exit 3").refuses("no compiler", "exited with status 3")


def test_the_base_can_run_in_an_environment_without_the_plugin(project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "old env"], check=True)
    (packages,) = (tmp_path / "old env").glob("lib/python*/site-packages")
    for entry in os.scandir(site.getsitepackages()[0]):
        if not any(name in entry.name for name in ("accelbench", "msgspec", "filelock")):
            (packages / entry.name).symlink_to(entry.path)
    project.costs(a=2)
    project.write("lib.py", (project.path / "lib.py").read_text() + "import sys\nCOSTS['a'] -= 'old env' in sys.prefix")
    project.tests()
    (old,) = packages.glob("iniconfig-*.dist-info")
    old.unlink()
    old.mkdir()
    (old / "METADATA").write_text("Name: iniconfig\nVersion: 0.1")
    (old / "top_level.txt").write_text("iniconfig")
    ran = project.gate(f"--accel-gate-python={tmp_path / 'old env'}", ref=".").fails("test_op[a]", "regressed +100.0%")
    assert "the base ran with iniconfig 0.1 (now " in ran.prose
    project.gate("--accel-gate-python=/no/such/python", ref=".").refuses("is neither a Python nor")


def test_the_shipped_suite_is_project_code_in_the_plugins_own_repository(project):
    shutil.copytree(os.path.dirname(pytest_accelbench.__file__), project.path / "pytest_accelbench")
    source = """
        import pytest, scripted
        @pytest.mark.benchmark(timer=scripted.clock)
        def test_a(benchmark): benchmark(lambda: scripted.spend({}))
    """
    project.write("pytest_accelbench/suite/test_it.py", source.format(0.001))
    project.commit()
    project.write("pytest_accelbench/suite/test_it.py", source.format(0.002))
    project.gate("pytest_accelbench/suite/test_it.py", fresh=True).fails("test_a", "regressed +100.0%")

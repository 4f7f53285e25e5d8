"""The hooks inside a side: where they send imports, what they see, and that they treat both sides alike."""

import os
import py_compile
import subprocess
import sys
import textwrap

import pytest
from two_trees import two_trees, write

from pytest_accelbench.gate.checkout.launching import roots_of
from pytest_accelbench.gate.worker.loading import Loading, python_path, write_sitecustomize

OLD, NEW = {"src/lib/__init__.py": "WHOSE = 'base'"}, {"src/lib/__init__.py": "WHOSE = 'head'"}
FINDER = """
    import importlib.machinery, importlib.util, sys
    class Loader(importlib.machinery.SourceFileLoader): pass
    class Finder:
        asked = []
        def find_spec(self, name, path=None, target=None):
            self.asked.append(name)
            if name == "lib":
                return importlib.util.spec_from_file_location(name, {0!r}, loader=Loader(name, {0!r}))
    sys.meta_path.append(Finder())
"""


@pytest.fixture
def python(tmp_path):
    """Run code in a Python as either side would start it. Return what it printed, and what the side would report."""
    changes = two_trees(tmp_path, OLD, NEW)
    (tmp_path / "site").mkdir()

    def run(side, code, *options):
        own, other = (changes.base, changes.head) if side == "base" else (changes.head, changes.base)
        roots, folder = roots_of(own, other, changes.head.path), tmp_path / f"{side}-hooks"
        write_sitecustomize(folder, roots)
        environment = {**os.environ, "PYTHONPATH": python_path(folder, str(tmp_path / "site"))}
        command = [sys.executable, *options, "-c", textwrap.dedent(code)]
        printed = subprocess.check_output(command, cwd=own.path, env=environment, text=True)
        return printed.strip(), Loading(roots, folder).take(look=False)

    return run


def install(tmp_path, how):
    source = tmp_path / "head/src/lib/__init__.py"
    if how == "links":
        (tmp_path / "site/lib").mkdir()
        (tmp_path / "site/lib/__init__.py").symlink_to(source)
    else:
        on_path = f"import sys; sys.path.append({str(source.parents[1])!r})"
        write(tmp_path, {"site/sitecustomize.py": FINDER.format(str(source)) if how == "finder" else on_path})


@pytest.mark.parametrize("how", ["path", "finder", "links"])
def test_an_editable_install_gives_each_side_its_own_tree(python, tmp_path, how):
    install(tmp_path, how)
    for side in ("base", "head"):
        printed, loaded = python(side, "import lib; print(lib.WHOSE)")
        assert (printed, loaded.own, loaded.foreign) == (side, {"src/lib/__init__.py": "lib"}, {})


def test_a_redirected_module_keeps_its_loader(python, tmp_path):
    install(tmp_path, "finder")
    assert python("base", "import lib; print(type(lib.__loader__).__name__, lib.WHOSE)")[0] == "Loader base"


@pytest.mark.parametrize("side", ["base", "head"])
def test_a_repeated_failed_import_asks_each_finder_once(python, tmp_path, side):
    install(tmp_path, "finder")
    code = """
        import importlib.util, sys
        for _ in range(11):
            importlib.util.find_spec("not_installed")
        print(sys.meta_path[-1].asked.count("not_installed"))
    """
    printed, loaded = python(side, code)
    assert (printed, loaded.not_found) == ("12", {"not_installed"})  # The first time, our finder asks too.


def test_a_failed_import_is_redirected_once_the_path_leads_to_the_working_tree(python, tmp_path):
    code = f"""
        import importlib.util, sys
        assert not importlib.util.find_spec("lib")
        sys.path.append({str(tmp_path / "head/src")!r})
        import lib
        print(lib.WHOSE)
    """
    assert python("base", code)[0] == "base"


def test_bytecode_is_used_only_if_the_other_tree_can_have_some(python, tmp_path):
    install(tmp_path, "path")
    source = tmp_path / "head/src/lib/__init__.py"
    source.write_text("WHOSE = 'bytecode'")
    py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    source.write_text("WHOSE = 'source'")
    assert [python("head", "import lib; print(lib.WHOSE)", *flag)[0] for flag in ((), ["-B"])] == ["bytecode", "source"]


def test_reads_writes_and_tests_for_a_file_are_told_apart(python, tmp_path):
    write(tmp_path / "data", {"read": "", "found": ""})
    code = """
        import os, pathlib
        pathlib.Path("../data/read").read_text()
        open("../data/log", "ab").close()
        assert os.path.exists("../data/found") and not pathlib.Path("flag").exists()
    """
    _, loaded = python("base", code)
    seen = (
        {os.path.basename(it) for it in each if "/data/" in it} for each in (loaded.read, loaded.written, loaded.found)
    )
    assert (*seen, loaded.missed) == ({"read"}, {"log"}, {"found"}, {"flag"})


def test_the_wrapped_functions_behave_as_built_in_ones(python):
    code = """
        import io, os, pickle
        class Holder:
            opener, stat = open, os.stat
        with Holder().opener(file=os.devnull, mode="w") as file:
            assert Holder().stat(file.fileno()) and os.stat in os.supports_fd
        print([pickle.loads(pickle.dumps(each)) is each for each in (open, io.open, os.stat)])
    """
    assert python("head", code)[0] == "[True, True, True]"

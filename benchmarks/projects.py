"""Gate many kinds of project, each once with a real slowdown and once with a harmless change.

Each is built by its own back end, which pip downloads, in an environment that sees this one's packages. The native
kinds need a C compiler. Name some kinds to run only those.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

PYTHON = "import time\n\n\ndef work():\n    time.sleep(PAUSE / 1000)\n"
C = "#include <unistd.h>\nvoid pause_now(void) { usleep(PAUSE * 1000); }\n"
EXTENSION = f"""#include <Python.h>
{C}
static PyObject *work(PyObject *self, PyObject *args) {{ pause_now(); Py_RETURN_NONE; }}
static PyMethodDef methods[] = {{{{"work", work, METH_NOARGS, ""}}, {{0}}}};
static struct PyModuleDef module = {{PyModuleDef_HEAD_INIT, "_core", 0, -1, methods}};
PyMODINIT_FUNC PyInit__core(void) {{ return PyModule_Create(&module); }}
"""
TEST = "import demo\n\n\ndef test_work(benchmark):\n    benchmark(demo.work)\n"
SETUP = (
    "from setuptools import *\nsetup(name='demo', packages=['demo'], ext_modules=[Extension('demo._core', ['core.c'])])"
)
JIT = """import ctypes, os, pathlib, subprocess
built = pathlib.Path(os.path.expanduser("~/.cache/demo/kernel.so"))
source = pathlib.Path(__file__).with_name("kernel.c")
if not built.exists():
    built.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", built, source], check=True)
work = ctypes.CDLL(str(built)).pause_now
"""
COMMAND = """import subprocess, sys
def test_work(benchmark):
    benchmark(subprocess.run, [sys.executable, "-c", "import demo; [demo.work() for _ in range(20)]"], check=True)
"""
CMAKE = """cmake_minimum_required(VERSION 3.18)
project(demo C)
find_package(Python COMPONENTS Interpreter Development.Module REQUIRED)
python_add_library(_core MODULE core.c WITH_SOABI)
install(TARGETS _core DESTINATION demo)
"""
MESON = """project('demo', 'c')
py = import('python').find_installation(pure: false)
py.extension_module('_core', 'core.c', install: true, subdir: 'demo')
py.install_sources('src/demo/__init__.py', subdir: 'demo')
"""


def pyproject(requires, backend, more="", version='version = "1"'):
    build = f'[build-system]\nrequires = {requires.split()}\nbuild-backend = "{backend}"'
    return {"pyproject.toml": f'{build}\n[project]\nname = "demo"\ndescription = "A demo"\n{version}\n{more}'}


@dataclass
class Kind:
    #: PAUSE stands for the milliseconds that a call takes.
    files: dict
    #: pip's arguments, run in the project after each change.
    install: str = "-e ."
    plugins: str = ""
    flags: list = field(default_factory=list)
    #: The gate cannot give the base its own code, and must say so.
    refused: bool = False


SRC = {"src/demo/__init__.py": PYTHON}
SETUPTOOLS = pyproject("setuptools", "setuptools.build_meta")
NATIVE = {"demo/__init__.py": "from ._core import work", "core.c": EXTENSION, "setup.py": SETUP}
SRC_NATIVE = {"src/demo/__init__.py": "from ._core import work", "core.c": EXTENSION}
KINDS = {
    "flat, not installed": Kind({"demo.py": PYTHON, "conftest.py": ""}, install=""),
    "pytest's pythonpath": Kind(
        {**SRC, "pytest.ini": "[pytest]\npythonpath = src"}, "", flags=["--import-mode=importlib"]
    ),
    "setuptools, editable": Kind({**SRC, **SETUPTOOLS}),
    "setuptools, strict editable": Kind({**SRC, **SETUPTOOLS}, "-e . --config-settings editable_mode=strict"),
    "setuptools, renamed folder": Kind(
        {
            "source/__init__.py": PYTHON,
            "setup.py": "import setuptools\nsetuptools.setup(name='demo', packages=['demo'], package_dir={'demo': 'source'})",
        }
    ),
    "setuptools, installed copy": Kind({**SRC, **SETUPTOOLS}, ".", refused=True),
    "namespace package": Kind(
        {
            "src/space/demo.py": PYTHON,
            "tests/test_work.py": TEST.replace("import demo", "from space import demo"),
            **SETUPTOOLS,
        }
    ),
    "hatch, generated version": Kind(
        {
            "src/demo/__init__.py": f"from ._version import version\n{PYTHON}",
            **pyproject(
                "hatchling hatch-vcs",
                "hatchling.build",
                '[tool.hatch.version]\nsource = "vcs"\n[tool.hatch.build.hooks.vcs]\nversion-file = "src/demo/_version.py"',
                'dynamic = ["version"]',
            ),
        }
    ),
    "flit": Kind({**SRC, **pyproject("flit_core", "flit_core.buildapi")}),
    "poetry": Kind({**SRC, **pyproject("poetry-core", "poetry.core.masonry.api")}),
    "pdm": Kind({**SRC, **pyproject("pdm-backend", "pdm.backend")}),
    "command-line tool": Kind({**SRC, **SETUPTOOLS, "tests/test_work.py": COMMAND}),
    "extension, Python changed": Kind(
        {**NATIVE, "core.c": EXTENSION.replace("PAUSE", "0"), "demo/__init__.py": f"from . import _core\n{PYTHON}"}
    ),
    "extension, C changed": Kind(NATIVE, refused=True),
    "extension, with a set-up command": Kind(
        NATIVE, plugins="setuptools", flags=["--accel-gate-setup=python setup.py -q build_ext -i"]
    ),
    "scikit-build-core, editable": Kind(
        {**SRC_NATIVE, "CMakeLists.txt": CMAKE, **pyproject("scikit-build-core", "scikit_build_core.build")},
        refused=True,
    ),
    "meson-python, installed copy": Kind(
        {**SRC_NATIVE, "meson.build": MESON, **pyproject("meson-python", "mesonpy")}, ".", refused=True
    ),
    "compiled at run time": Kind({"demo/__init__.py": JIT, "demo/kernel.c": C, "conftest.py": ""}, install=""),
    "pytest-cov and pytest-timeout": Kind(
        {**SRC, **SETUPTOOLS},
        plugins="pytest-cov pytest-timeout",
        flags=["--cov=demo", "--cov-fail-under=100", "--timeout=1"],
    ),
    "pytest-randomly and xdist": Kind({**SRC, **SETUPTOOLS}, plugins="pytest-randomly pytest-xdist", flags=["-n2"]),
}
IGNORED = "__pycache__\nbuild\n*.so\n*.egg-info\n_version.py\n.coverage\n.pdm-build\n"


def outcome(kind, folder, *, slower):
    """Commit the project, change it, install it, and gate it."""
    project, python = folder / "project", folder / "env/bin/python"
    environment = {**os.environ, "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}

    def run(*command, check=True, **more):
        done = subprocess.run(command, cwd=project, env=environment | more, capture_output=True, text=True, check=False)
        if check and done.returncode:
            sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
        return done

    def write(pause):
        for name, text in {".gitignore": IGNORED, "tests/test_work.py": TEST, **kind.files}.items():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(text.replace("PAUSE", pause))

    write("1")
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    (packages,) = folder.glob("env/lib/python*/site-packages")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    for command in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@example.invalid", "commit", "-qm", "Base"],
    ):
        run("git", *command)
    write("3" if slower else "(2 - 1)")
    if arguments := f"{kind.plugins} {kind.install}".split():
        run(python, "-m", "pip", "install", "-q", *arguments)
    (folder / "home").mkdir()
    # Not `python -m pytest`, which would put the project's top on the path.
    done = run(
        python,
        "-c",
        "import sys; del sys.path[0]; import pytest; sys.exit(pytest.main())",
        "--accel-gate=HEAD",
        *kind.flags,
        check=False,
        HOME=str(folder / "home"),
    )
    found = {(0, False): "green", (1, True): "red", (4, False): "refused"}.get(
        (done.returncode, "1 regressed" in done.stdout), "other"
    )
    return found, done.stdout + done.stderr


def main():
    wrong = 0
    for name in sys.argv[1:] or KINDS:
        kind, results = KINDS[name], []
        for slower in (True, False):
            with tempfile.TemporaryDirectory() as folder:
                found, output = outcome(kind, Path(folder), slower=slower)
            results.append(found)
            expected = "red" if slower else "green"
            if found != ("refused" if kind.refused else expected):
                wrong += 1
                print(output)
        print(f"{name:36} slower: {results[0]:8} harmless: {results[1]}", flush=True)
    print(f"wrong outcomes: {wrong}")


if __name__ == "__main__":
    main()

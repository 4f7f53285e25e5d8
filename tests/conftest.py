import importlib.util
import json
import os
import shutil
import sys
import textwrap
import xml.etree.ElementTree as ET
from dataclasses import dataclass
from pathlib import Path

import pytest
from _pytest.pytester import SysModulesSnapshot

from pytest_accelbench.workers.leases import lease_of

HELPERS = Path(__file__).parent / "helpers"
sys.path.append(str(HELPERS))
PRELUDE = "import pytest, torch, scripted\nfrom scripted import spend\n"
HAS_XLA = importlib.util.find_spec("torch_xla") is not None
OFFLINE = ("disable-quic", "disable-background-networking", "disable-component-update", "disable-sync", "no-first-run")
# What leans most on other libraries, by the start of its id. CI has no time to run everything in every environment.
VERSION_TESTS = (
    *("test_budgets", "test_cases", "test_markers", "test_options", "test_private_names", "test_plugin.py::test_a_"),
    *("backends/test_cuda", "backends/test_tpu", "metrics/test_assertions"),
    *("measure/test_c", "measure/test_modes", "measure/test_same_work"),
    *("report/test_bridge.py::test_a_row", "report/test_saved", "report/test_summary"),
    *("gate/test_plain.py::test_the_fixtures", "gate/test_plain.py::test_pytest_timeout"),
    *("workers/test_children.py::test_a_crash", "workers/test_xdist.py::test_compare_fail"),
    "workers/test_xdist.py::test_another_run",
    *(
        "history/test_bisect.py::test_better",
        "history/test_trends.py::test_git_orders",
        "history/test_steps.py::test_s",
    ),
)


def pytest_configure(config):
    """Let a test use the plugin's fixtures directly: briefly, and without waiting for the other xdist worker."""
    lease_of(config).inherit()


def pytest_collection_modifyitems(items):
    for item in items:
        if "accelbench" in item.fixturenames and not item.get_closest_marker("benchmark"):
            item.add_marker(pytest.mark.benchmark(max_time=0.005))


def pytest_benchmark_generate_machine_info():
    return {"node": "test"}  # The real answer takes a second.


def pytest_itemcollected(item):
    if item.nodeid.partition("tests/")[2].startswith(VERSION_TESTS):
        item.add_marker("versions")


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and not HAS_XLA:
        pytest.skip("torch_xla is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("xla") and os.environ.get("ACCELBENCH_REQUIRE_XLA"):
        report.outcome, report.longrepr = "failed", f"This environment must run the XLA tests: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _own_host(monkeypatch, tmp_path_factory):
    """Give each test's runs their own locks, and nothing of the run that they are inside."""
    monkeypatch.setenv("ACCELBENCH_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
    # Plugins that come with the tests' own dependencies would double the time that each process takes to start.
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:anyio -p no:hypothesispytest -p no:huggingface_hub")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name in [name for name in os.environ if name.startswith("PYTEST_XDIST")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PYTHONPATH", str(HELPERS), prepend=os.pathsep)
    monkeypatch.syspath_prepend(HELPERS)
    monkeypatch.setattr("xdist.plugin._sys_path", sys.path.copy())  # What the workers of a run start with.
    # torch 2.6's Dynamo leaves an earlier run's test_it in the globals of what it compiled, and then objects.
    if ours := sys.modules.get("pytest_accelbench.measure.compile.wrapping"):
        vars(ours).pop("__import_test_it", None)
    temporary = str(tmp_path_factory.getbasetemp())

    def forget_test_modules(_):
        # pytester would also unload torch's modules, which cannot be imported twice.
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__") if type(module) is type(sys) else "").startswith(temporary):
                del sys.modules[name]

    monkeypatch.setattr(SysModulesSnapshot, "restore", forget_test_modules)


@dataclass
class Ran:
    status: int
    output: str
    #: By test name: "passed", "skipped", "failure" or "error", and the text that came with it.
    tests: dict
    rows: dict

    @property
    def prose(self):
        """The output as one line, for sentences that may have been wrapped."""
        return " ".join(self.output.split())

    def outcomes(self):
        return {name: outcome for name, (outcome, _) in self.tests.items()}

    def passes(self, count):
        assert (self.status, list(self.outcomes().values())) == (0, ["passed"] * count), self.output
        return self

    def fails(self, name, *phrases):
        (outcome, text), *others = [each for key, each in self.tests.items() if name in (key, key.partition("[")[0])]
        assert not others
        assert self.status == 1, self.output
        assert outcome in ("failure", "error"), self.output
        for phrase in phrases:
            assert phrase in text, text
        return self

    def refuses(self, *phrases):
        assert (self.status, self.tests) == (4, {}), self.output
        for phrase in phrases:
            assert phrase in self.output, self.output

    def figures(self, name):
        (row,) = [row for key, row in self.rows.items() if name in (key, key.partition("[")[0])]
        return row["extra_info"]["accelbench"]


def read_run(status, output, directory):
    junit, saved = directory / "junit.xml", directory / "rows.json"
    tests, rows = {}, []
    for case in ET.parse(junit).iter("testcase") if junit.exists() else ():
        events = [each for each in case if each.tag in ("failure", "error", "skipped")]
        text = "\n".join(f"{each.get('message')}\n{each.text}" for each in events)
        if case.get("name"):
            tests[case.get("name")] = (events[0].tag if events else "passed", text)
    if saved.exists() and saved.stat().st_size:
        rows = json.loads(saved.read_text(), parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))[
            "benchmarks"
        ]
    junit.unlink(missing_ok=True)
    saved.unlink(missing_ok=True)
    return Ran(status, output, tests, {row["name"]: row for row in rows})


@pytest.fixture
def run(pytester, tmp_path_factory):
    """Write `source`, a sample file or text, as test_it.py, and run pytest: in this process, unless `fresh` or `via`."""
    directory = tmp_path_factory.mktemp("results")

    def run(source, *args, fresh=False, via=(), prelude=PRELUDE, cwd=None):
        if isinstance(source, Path):
            shutil.copy(source, pytester.path / "test_it.py")
        elif source:
            (pytester.path / "test_it.py").write_text(prelude + textwrap.dedent(source))
        files = f"--junitxml={directory / 'junit.xml'}", f"--benchmark-json={directory / 'rows.json'}"
        args = ("-p", "scripted", "--benchmark-max-time=0.005", *files, *args)
        os.chdir(cwd or pytester.path)
        if fresh or via:
            result = pytester.run(sys.executable, *via, "-m", "pytest", *args, timeout=900)
        else:
            result = pytester.runpytest_inprocess(*args, no_reraise_ctrlc=True)
        return read_run(result.ret, "\n".join([*result.outlines, *result.errlines]), directory)

    return run


@pytest.fixture
def sample(request):
    """Find a file of tests for a nested run, in the `samples` folder beside the test."""
    return lambda name: request.path.parent / "samples" / f"{name}.py"


@pytest.fixture
def program():
    """Find a program that pip cannot install. Without it the test is skipped, except in CI."""

    def find(*names):
        if path := next(filter(None, map(shutil.which, names)), None):
            return path
        return (pytest.fail if os.environ.get("ACCELBENCH_REQUIRE_PROGRAMS") else pytest.skip)(f"no {names[0]} on PATH")

    return find


@pytest.fixture
def browser(program, tmp_path):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium", "chromium-browser", "google-chrome")
    for flag in ("headless", "disable-gpu", "window-size=1300,900", f"user-data-dir={tmp_path / 'profile'}", *OFFLINE):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # It does not start as root otherwise.
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def fakedev():
    import torch.utils.backend_registration

    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot register a device from Python")
    return "-p", "fakedev", "--accel=fakedev", "--accel-precision=fp32"

"""What was written against a release, or saved by it, still works.

Each folder here is named for a released commit, and holds what that commit documented, collected and saved.
"""

import csv
import dataclasses
import inspect
import json
import pkgutil
from pathlib import Path

import pytest
from examples import write_examples

from pytest_accelbench import cli


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*/interface.json")), ids=lambda file: file.parent.name)
def release(request):
    return request.param.parent


@pytest.fixture
def interface(release):
    return json.loads((release / "interface.json").read_text())


def test_every_name_keeps_its_arguments(interface):
    for name, arguments in interface["api"].items():
        owner, _, member = f"pytest_accelbench.{name}".rpartition(".")
        owner = pkgutil.resolve_name(owner.replace(".", ":", 1) if name[0].isupper() else owner)
        fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
        assert member in fields or hasattr(owner, member), name
        if arguments:
            assert list(inspect.signature(getattr(owner, member)).parameters)[: len(arguments)] == arguments, name


def test_every_flag_ini_key_marker_and_fixture_is_there(interface, pytestconfig, request):
    for flag in interface["flags"]:
        pytestconfig.getoption(flag)
        pytestconfig.getini(flag.removeprefix("--").replace("-", "_"))
    assert pytestconfig.getini("accel_counters") == []
    markers = {line.partition(":")[0].partition("(")[0] for line in pytestconfig.getini("markers")}
    assert set(interface["markers"]) <= markers
    assert all(request.session._fixturemanager.getfixturedefs(name, request.node) for name in interface["fixtures"])


def test_the_examples_keep_their_ids_and_pass(run, pytester, release, interface):
    write_examples(release / "examples.md", pytester.path)
    assert set(interface["example_ids"]) <= set(run(None, "--co", "-q").output.splitlines())
    ran = run(None, "--accel-compile=eager", fresh=True)
    expected = {
        id_.partition("::")[2] for id_ in interface["example_ids"] if "inductor" not in id_ and "[xla" not in id_
    }
    assert (ran.status, {name for name, outcome in ran.outcomes().items() if outcome == "passed"}) == (0, expected), (
        ran.output
    )


def test_a_vendors_timer_is_told_whether_it_may_replay(run, pytester):
    pytester.makeconftest("""
        from pytest_accelbench.backends.cpu import CpuBackend
        seen = []
        class Vendor(CpuBackend):
            def timer(self, name, work, clock):
                seen.append(work.replayable)
                return super().timer(name, work, clock)
        def pytest_accel_backends(): return [Vendor("cpu")]
    """)
    source = """
        from conftest import seen
        @pytest.mark.parametrize("setup", [None, lambda: ((), {})])
        def test_a(accelbench, setup):
            accelbench.using(setup=setup)(lambda: torch.ones(2))
            assert seen.pop() is (setup is None)
    """
    run(source, "--accel=cpu").passes(2)


def test_the_shipped_suite_keeps_its_ids(run, interface):
    package = Path(cli.__file__).parent
    lines = run(None, "--co", "-q", "--pyargs", "pytest_accelbench.suite", f"--rootdir={package}").output.splitlines()
    assert set(interface["suite_ids"]) <= {line.rpartition("/")[2] for line in lines}


@pytest.mark.parametrize("name", ["timed", "gated"])
def test_a_saved_run_gives_all_that_it_gave_then(release, name, tmp_path, monkeypatch):
    monkeypatch.chdir(release)
    assert (
        cli.main(["report", f"{name}.json", *(f"-o{tmp_path}/now.{kind}" for kind in ("json", "csv", "md", "html"))])
        == 0
    )
    then, now = (json.loads(file.read_text()) for file in (release / f"{name}.report.json", tmp_path / "now.json"))
    for old, new in zip(then.pop("cases"), now.pop("cases"), strict=True):
        assert old.items() <= new.items()
    assert then.items() <= now.items()
    then, now = (
        csv.DictReader(file.read_text().splitlines()) for file in (release / f"{name}.report.csv", tmp_path / "now.csv")
    )
    for old, new in zip(then, now, strict=True):
        assert old.items() <= new.items()
    rows = [line for line in (release / f"{name}.report.md").read_text().splitlines() if line.startswith("|")]
    assert set(rows) <= set((tmp_path / "now.md").read_text().splitlines())

"""`accelbench bisect`, on small repositories whose benchmarks run on the scripted clock."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_accelbench import cli

TESTS = (Path(__file__).parent / "samples" / "two_ops.py").read_text()
LIB = "import scripted\nCOSTS = {}\ndef work(name):\n    scripted.spend(COSTS[name] / 1000)\n    return name\n"


@pytest.fixture
def bisect(repository, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    # Each comparison starts several processes, which need none of the other plugins that are installed here.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p pytest_benchmark.plugin -p scripted --benchmark-max-time=0.005")
    report = tmp_path / "bisect.json"

    def run(*args, interrupt_at=None):
        script = "import sys; del sys.path[0]; from pytest_accelbench.cli import main; sys.exit(main())"
        ours = [] if "--" in args else ["--"]
        command = [sys.executable, "-c", script, "bisect", "-o", report, *args, *ours, "-p", "pytest_accelbench.plugin"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            seen = ""
            while interrupt_at and interrupt_at not in seen and (line := process.stderr.readline()):
                seen += line
            if interrupt_at:
                process.send_signal(signal.SIGTERM)
            process.err, process.out = seen + process.stderr.read(), process.stdout.read()
        process.report = json.loads(report.read_text()) if report.exists() else None
        return process

    yield run
    assert not list(temporary.glob("accelbench-*")), "it left a temporary tree"


def costs(repository, subject="Change", file="lib.py", **given):
    repository.write(file, LIB.format({"a": 1, "b": 1, **given}))
    return repository.commit(subject)


def everything_in(folder):
    return {file: file.is_file() and (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("*")}


def test_it_steps_over_a_broken_commit_goes_on_after_an_interrupt_and_touches_nothing(bisect, repository, tmp_path):
    repository.write("test_ops.py", TESTS)
    repository.write("pytest.ini", "[pytest]\naddopts = --junitxml=junit.xml --benchmark-autosave --accel-report=a.md")
    good, slow = costs(repository), costs(repository, "<b>Slow</b> `it` down\x1b[31m", a=2)
    repository.write("lib.py", "(")
    broken = repository.commit()
    costs(repository, a=2)
    repository.git("bisect", "start")
    repository.write("lib.py", LIB.format({"a": 9, "b": 9}))
    before = everything_in(repository.path)

    outputs = [f"-o{tmp_path}/bisect.{suffix}" for suffix in ("md", "html", "csv")]
    first = bisect(good, *outputs, interrupt_at=f"comparing {good[:10]}..{slow[:10]}")
    assert (first.returncode, first.report) == (130, None), first.err
    assert "3 commits left" in first.err
    assert "The same command goes on" in first.err

    second = bisect(good, *outputs)
    assert second.returncode == 0, second.err
    assert "the selected tests" not in second.err
    assert "2 tests" not in first.err + second.err
    ((found,), (skipped,)) = second.report["culprits"], second.report["stepped_over"]
    assert (found["id"], found["commit"], found["figure"]) == ("test_ops.py::test_op[a]", slow, "time")
    assert [found["change"], found["before"], found["after"]] == pytest.approx([1, 0.001, 0.002])
    low, high = found["interval"]
    assert 0 < low < found["change"] < high
    assert (1 + low) * (1 + high) == pytest.approx(2**2)  # It is symmetric in the log of the ratio.
    assert (skipped["commit"], "SyntaxError" in skipped["reason"]) == (broken, True)
    assert f"culprit {slow[:10]}  <b>Slow</b> `it` down\\x1b[31m" in second.out
    assert "time: 1 ms -> 2 ms" in second.out
    assert "uncommitted changes" in second.out
    assert "&lt;b&gt;Slow" in (tmp_path / "bisect.html").read_text()
    assert "`` <b>Slow</b> `it` down" in (tmp_path / "bisect.md").read_text()
    assert slow in (tmp_path / "bisect.csv").read_text()
    assert everything_in(repository.path) == before
    assert not list((tmp_path / "cache").rglob("*.jsonl")), "a finished search would never be measured again"


def test_an_uncommitted_benchmark_runs_on_commits_that_are_each_built_once(bisect, repository, tmp_path):
    repository.write(".gitignore", "lib.py\n_version.py")
    good, slow = costs(repository, file="lib.in"), costs(repository, file="lib.in", b=3)
    (repository.path / "lib.in").unlink()
    broken, bad = repository.commit(), costs(repository, file="lib.in", a=2, b=3)
    repository.write("lib.py", LIB.format({}))
    repository.write("_version.py", "")
    repository.write("test_new.py", f"import _version\n{TESTS}")
    done = bisect(good, "--", f"--accel-gate-setup=echo >> {tmp_path}/builds; cp lib.in lib.py")
    assert done.returncode == 1, done.out + done.err
    assert [(each["id"], each["commit"]) for each in done.report["culprits"]] == [("test_new.py::test_op[b]", slow)]
    assert [(each["id"], each["kind"], each["commits"]) for each in done.report["ranges"]] == [
        ("test_new.py::test_op[a]", "broken", [broken, bad])
    ]
    assert (tmp_path / "builds").read_text() == "\n" * 4
    assert "lib.in" in done.report["stepped_over"][0]["reason"]


def test_a_benchmark_that_came_with_a_merge_finds_the_commit_on_its_branch(bisect, repository):
    good = costs(repository)
    repository.git("checkout", "-q", "-b", "topic")
    slow = costs(repository, a=2)
    repository.git("checkout", "-q", "main")
    repository.git("merge", "-q", "--no-ff", "--no-commit", "topic")
    repository.write("tests/test_ops.py", TESTS)
    repository.write("pytest.ini", "[pytest]\npythonpath = .\naddopts = --benchmark-disable")
    merge = repository.commit()
    done = bisect(good, "--", "tests/test_ops.py::test_op[a]")
    assert [(each["commit"], each["merges"]) for each in done.report["culprits"]] == [(slow, [merge])], done.out


@pytest.mark.versions
def test_better_finds_an_improvement(bisect, repository):
    repository.write("test_ops.py", TESTS)
    good, fast = costs(repository, a=4), costs(repository)
    (found,) = bisect(good, "--better").report["culprits"]
    assert (found["commit"], found["change"]) == (fast, pytest.approx(-0.75))


def test_nothing_compared_is_no_success(bisect, repository):
    repository.write("test_ops.py", "def test_op(benchmark): open('data.bin')")
    ends = repository.commit(), repository.commit()
    repository.write("test_new.py", "import absent")
    done = bisect(*ends)
    assert "test_new.py does not load in the working tree: ModuleNotFoundError" in done.out
    assert (done.returncode, done.report["complete"]) == (1, False)
    assert done.out.startswith("nothing could be compared")
    assert "data.bin" in done.report["not_searched"][0]["reason"]


def test_pytests_own_complaint_is_passed_on(bisect, repository):
    done = bisect(costs(repository), costs(repository), "--", "--accel-gate-threshold=5")
    assert done.returncode == 2
    assert "--accel-gate-threshold: '5' is not a percentage" in done.err


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["nowhere"], "'nowhere' is not a commit here"),
        (["HEAD"], "are the same commit"),
        (["HEAD", "HEAD~1"], "Name the older commit first"),
        (["side"], "side is not an ancestor of HEAD. Start from where they forked"),
        (["HEAD~1", "-o", "out.txt"], "does not name a format"),
        (["HEAD~1", "--", "--accel-gate=main"], "GOOD takes its place"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(repository, capsys, args, cause):
    repository.commit()
    repository.git("checkout", "-q", "-b", "side")
    repository.commit("Elsewhere")
    repository.git("checkout", "-q", "main")
    repository.commit()
    assert cli.main(["bisect", *args]) == 2
    assert cause in capsys.readouterr().err


def test_it_needs_a_repository_and_pytests_arguments_after_the_dashes(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.chdir(tmp_path)
    assert cli.main(["bisect", "v1"]) == 2
    assert "has no git history" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        cli.main(["bisect", "v1", "v2", "-k", "geglu"])
    assert "go after --" in capsys.readouterr().err

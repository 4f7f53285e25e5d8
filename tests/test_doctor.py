"""`accelbench doctor`."""

import os
import re
import shutil
from pathlib import Path

import pytest

from pytest_accelbench import cli
from pytest_accelbench.doctor import noise


@pytest.fixture
def doctor(capsys, pytester, monkeypatch):
    def doctor(*, measures_noise=False):
        if not measures_noise:  # That keeps a core busy for seconds.
            monkeypatch.setattr(noise, "describe", lambda threshold: "not measured")
        status = cli.main(["doctor"])
        return status, " ".join(capsys.readouterr().out.split())

    return doctor


def test_a_device_that_crashes_is_a_mismatch_and_the_others_are_still_examined(doctor, pytester, monkeypatch, sample):
    pytester.makeini("[pytest]\naddopts = --accel-gate=no-such-ref")
    pytester.makepyfile(vendor=sample("bad_vendor").read_text())
    monkeypatch.setenv("PYTEST_PLUGINS", "vendor")
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, output = doctor(measures_noise=True)
    assert status == 1
    assert "npu (auto): found, but it does not work" in output
    assert "Mismatches npu: a small matmul could not be measured: Aborted" in output
    assert "measures: time, peak memory, FLOPs, graphs, fallbacks, transfers, collectives cannot measure: XLA" in output
    assert "checked, and right: FLOPs, transfers not proven: time, which reads 0.75 x a fetch" in output
    assert "cpu: its peak memory figure is wrong: 1 B for a 16 MiB temporary; it should be 16 MiB. For more" in output
    assert "install no-such-compiler, or set CXX" in output


def test_it_works_in_a_clone_beside_the_installed_package(doctor, pytester):
    shutil.copytree(Path(cli.__file__).parent, pytester.path / "pytest_accelbench")
    _, output = doctor()
    assert "measures: time, peak memory" in output


def test_a_broken_torch_is_named(doctor, pytester):
    pytester.makepyfile(torch="raise OSError('libcudnn.so.9: cannot open shared object file')")
    status, output = doctor()
    assert status == 1
    assert "does not load (OSError: libcudnn.so.9" in output


@pytest.mark.xla
def test_xla_is_examined_and_a_version_that_does_not_fit_is_a_mismatch(doctor, pytester, monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    status, output = doctor()
    assert status == 0, output
    assert re.search(
        r"XLA counters [^;]*timers: wall; default compiler: openxla checked, and right: [^:]*FLOPs, transfers", output
    )
    (pytester.mkdir("torch_xla-2.1.0.dist-info") / "METADATA").write_text("Name: torch_xla\nVersion: 2.1.0\n")
    monkeypatch.setenv("PYTHONPATH", str(pytester.path), prepend=os.pathsep)
    status, output = doctor()
    assert status == 1
    assert "xla: torch_xla 2.1.0 does not work with torch 2.9" in output


@pytest.mark.parametrize(("slowdown", "start"), [(0.01, "quiet"), (0.3, "noisy")])
def test_noise_is_the_drift_of_the_same_work(slowdown, start):
    now = [0.0]

    def work():
        now[0] += 0.001 * (1 + slowdown * (int(now[0]) % 2))

    found = noise.describe(0.05, work, clock=lambda: now[0])
    assert found.startswith(f"{start}: the same work's time moves by {slowdown:.1%}")

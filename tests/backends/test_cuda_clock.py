"""The GPU's clock and its throttling: the real nvidia-ml-py, on a stand-in for the driver's library."""

import itertools
import sys
from types import SimpleNamespace

import fakecuda
import pytest

from pytest_accelbench.backends.work import Clock
from pytest_accelbench.measure.timing.throttling import ClockWatch
from pytest_accelbench.results import Measurement

pytestmark = pytest.mark.versions

FAST, SLOW = Clock(1980), Clock(990, ("temperature",))


@pytest.fixture
def nvml(monkeypatch):
    """A library that has only these functions, so a call that would change a setting fails."""
    pynvml = pytest.importorskip("pynvml")
    state = SimpleNamespace(mhz=1980, reasons=0, names=pynvml)

    def giving(read):
        def function(*args):
            args[-1]._obj.value = read()
            return pynvml.NVML_SUCCESS

        return function

    functions = state.functions = {
        "nvmlInitWithFlags": lambda flags: pynvml.NVML_SUCCESS,
        "nvmlDeviceGetHandleByUUID": lambda uuid, _: int(uuid.value.decode() != f"GPU-{fakecuda.UUID}"),
        "nvmlDeviceGetMaxClockInfo": giving(lambda: 1980),
        "nvmlDeviceGetClockInfo": giving(lambda: state.mhz),
        "nvmlDeviceGetCurrentClocksThrottleReasons": giving(lambda: state.reasons),
    }

    def find(name):
        assert name in functions or name.startswith("nvmlDeviceGet")
        return functions.get(name, lambda *args: pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", int)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", find)
    return state


def read_clock():
    with fakecuda.installed():
        return fakecuda.Backend().clock_reader()()


@pytest.mark.parametrize(
    ("mhz", "reason", "causes"),
    [
        (1950, "SwPowerCap", ()),
        (1400, "SwPowerCap", ("power cap",)),
        (1400, "HwSlowdown", ("hardware slowdown",)),
        (1400, "SwThermalSlowdown", ("temperature",)),
        (1400, "HwThermalSlowdown", ("temperature",)),
        (1400, "HwPowerBrakeSlowdown", ("power brake",)),
        (1400, "ApplicationsClocksSetting", ()),
        (300, "GpuIdle", ()),
    ],
)
def test_a_low_clock_is_throttled_unless_it_is_idle_or_locked(nvml, mhz, reason, causes):
    nvml.mhz, nvml.reasons = mhz, getattr(nvml.names, f"nvmlClocksThrottleReason{reason}")
    assert read_clock() == (mhz, causes)


@pytest.mark.parametrize("function", ["nvmlDeviceGetHandleByUUID", "nvmlDeviceGetClockInfo"])
def test_a_gpu_that_does_not_answer_has_no_clock(nvml, function):
    del nvml.functions[function]
    assert read_clock() is None


def test_without_the_package_there_is_no_clock(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert read_clock() is None


def watched(clocks, patience, agree=float):
    """Take three samples. Each takes a second of the patience, and reads as its own number."""
    watch = ClockWatch(iter(clocks).__next__, agree, patience, itertools.count().__next__)
    numbers = itertools.count()
    return [watch.sample(numbers.__next__) for _ in range(3)], watch.added_to(Measurement())


def test_throttled_samples_are_retaken():
    samples, measured = watched([FAST, SLOW, SLOW, FAST, FAST], patience=2)
    assert (samples, measured.clock_mhz, measured.flags) == ([0, 3, 4], 1980, ())


def test_throttling_that_lasts_is_kept_and_flagged():
    samples, measured = watched([FAST, *[SLOW] * 4], patience=2)
    assert (samples, measured.clock_mhz, measured.flags) == ([0, 3, 4], 990, ("throttled",))
    assert measured.notes == ("the GPU was throttled (temperature) in 2 of 3 readings, down to 990 MHz",)


def test_a_rank_follows_another_that_is_throttled():
    samples, measured = watched([FAST] * 4, patience=1, agree=lambda value: max(value, 1.0))
    assert (samples, measured.flags, measured.notes) == (
        [1, 2, 3],
        ("throttled",),
        ("another rank's GPU was throttled",),
    )


@pytest.mark.parametrize("throttled", [False, True])
def test_a_row_has_the_clock(run, nvml, throttled, pytester):
    nvml.mhz, nvml.reasons = 1400, nvml.names.nvmlClocksThrottleReasonSwPowerCap if throttled else 0
    source = "import fakecuda\ndef test_a(accelbench): accelbench(lambda: fakecuda.driver.launch(1e-3))"
    ran = run(source, "-p", "fakecuda", "--accel=fakecuda", "--accel-report=report.json").passes(1)
    saved = ran.figures("test_a")
    assert (saved["clock_mhz"], "throttled" in saved["flags"]) == (1400, throttled)
    assert ("throttled (power cap)" in ran.prose) == throttled
    assert '"clock_mhz": 1400' in (pytester.path / "report.json").read_text()

import pytest
import torch

from pytest_accelbench._util import units
from pytest_accelbench.errors import BadValue

pytestmark = [pytest.mark.versions, pytest.mark.cuda_build]

TEST = "def test_a(precision): pass"
ABSENT = "cuda:99" if torch.cuda.is_available() else "cuda"


@pytest.mark.parametrize(
    ("flag", "phrase"),
    [
        ("--accel=gpu9", "choose from auto, cpu, cuda"),
        ("--accel=", "it is empty"),
        (f"--accel={ABSENT}", "--accel-missing=skip"),
        ("--accel=tpu", "--accel-missing=emulate"),
        ("--accel-precision=fp8", "choose from fp64, fp32"),
        ("--accel-timer=cudagraph", "cpu has no cudagraph timer"),
        ("--accel-device-count=0", "is not above zero"),
        ("--accel-size=huge", "choose from small, full"),
        ("--accel-gate-strict", "does nothing without --accel-gate"),
        ("--accel-gate-fail-on=slow", "choose from inconclusive, incomparable, new, removed"),
        ("--accel-gate-memory-threshold=5ms", "neither a percentage nor a size"),
        ("--accel-profile=test_it.py", "is a file"),
        ("--accel-report=", "it is empty"),
        ("--accel-report=report.pdf", "End it in one of .md, .csv, .json, .html"),
        ("--accel-report=test_it.py/report.md", "cannot be written: Not a directory"),
        (f"--accel-report={'x' * 300}.md", "cannot be written"),
    ],
)
def test_a_bad_flag_is_refused_with_the_way_out(run, flag, phrase):
    run(TEST, flag).refuses(phrase)


def test_an_absent_device_can_be_skipped(run):
    ran = run("def test_a(device): pass", f"--accel=CPU, {ABSENT}", "--accel-missing=skip")
    assert ran.outcomes() == {"test_a[cpu]": "passed", f"test_a[{ABSENT}]": "skipped"}


def test_ini_keys_are_defaults_for_the_flags(run, pytester):
    table = "tool.pytest" if pytest.version_tuple[0] >= 9 else "tool.pytest.ini_options"
    pytester.makepyprojecttoml(f'[{table}]\naccel_precision = ["bf16", "fp64"]\naccel_deterministic = true')
    source = "def test_a(precision): assert torch.are_deterministic_algorithms_enabled()"
    assert list(run(source).passes(2).tests) == ["test_a[cpu-bf16]", "test_a[cpu-fp64]"]
    assert list(run(source, "--accel-precision=fp16").passes(1).tests) == ["test_a[cpu-fp16]"]
    run(TEST, "-o", "accel_missing=ignore").refuses("accel_missing: 'ignore' is not valid")


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (units.parse_time, "2.5 ms", 0.0025),
        (units.parse_time, "5MIN", 300),
        (units.parse_time, "3µs", 3e-6),
        (units.parse_time, 1e-7, 1e-7),
        (units.parse_bytes, "64MiB", 64 * 2**20),
        (units.parse_bytes, "1.5 gb", 1_500_000_000),
        (units.parse_fraction, "2.5 %", 0.025),
        (units.parse_fraction, 0.1, 0.1),
        (units.parse_flops, "2 TFLOP", 2e12),
    ],
)
def test_usual_spellings_are_read(parse, text, value):
    assert parse(text) == pytest.approx(value)


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *((units.parse_time, text) for text in ("-1s", "nan", "1e999", "2,5 ms", True)),
        *((units.parse_fraction, text) for text in ("5", "0%")),
        (units.parse_bytes, "5ms"),
        (units.parse_count, 1.5),
    ],
)
def test_doubtful_quantities_are_refused(parse, text):
    with pytest.raises(BadValue, match="is not a"):
        parse(text)

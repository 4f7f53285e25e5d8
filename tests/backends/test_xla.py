import pytest
from nested import inner_tests

pytestmark = pytest.mark.xla


FAILURES = {
    "test_dropped": "executed nothing on xla",
    "test_on_the_host": "ran on cpu",
    "test_new_shapes": "still compiling",
    "test_memory": "Out of memory on xla",
    "test_remembered": "Called again with other values",
}


@pytest.fixture
def ran(run_once, sample):
    return run_once(sample("xla_timing"), "--accel=cpu,xla", "--accel-profile=profiles", fresh=True)


@pytest.mark.parametrize("name", inner_tests(__file__, "xla_timing", but=FAILURES))
def test_a_sound_case_passes(ran, name):
    ran.passed(name)


@pytest.mark.parametrize("name", FAILURES)
def test_a_case_that_goes_wrong_fails_with_the_cause(ran, name):
    ran.fails(name, FAILURES[name])


def test_a_test_that_names_no_device_runs_on_both(ran):
    ran.passed("test_backward[cpu-bwd-fp32-eager]").passed("test_backward[xla-bwd-amp_bf16-eager]")


def test_the_run_says_where_peak_memory_comes_from(ran):
    assert "peak memory is from the compiler's report" in ran.prose


def test_training_defaults_to_autocast_and_openxla(ran):
    assert "test_training[xla-fwd_bwd-amp_bf16-openxla]" in ran.rows


def test_a_profile_has_the_program_and_the_metrics(ran):
    (hlo,) = (ran.folder / "profiles").glob("test_after*.hlo.txt")
    assert "sine(" in hlo.read_text()
    assert "CompileTime" in hlo.with_name(hlo.name.replace("hlo", "metrics")).read_text()


def test_an_emulated_tpu_is_called_xla_everywhere(run, sample):
    ran = run(sample("on_tpu"), "--accel=tpu", "--accel-missing=emulate", "--accel-verify", fresh=True).passes(1)
    figures = ran.figures("test_a[xla-fwd-bf16-eager]")
    assert (figures["device"], figures["emulated"], figures["checked"]) == ("xla", True, ["its eager run on cpu"])
    assert "xla (emulated, in place of an absent tpu)" in ran.prose
    assert "8 virtual devices" in ran.prose

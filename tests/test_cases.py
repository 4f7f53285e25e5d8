import pytest

pytestmark = pytest.mark.versions


def test_ids_name_the_resolved_axes_before_the_tests_own(run, sample):
    ran = run(
        sample("case_ids"),
        "--collect-only",
        "-q",
    )
    assert [line.partition("::")[2] for line in ran.output.splitlines() if "::" in line] == [
        *(f"test_a[cpu-{mode}-fp32-{compiler}-256]" for mode in ("fwd", "bwd") for compiler in ("eager", "inductor")),
        *("test_b[cpu]", "test_c[cpu-bf16]", "test_c[cpu-amp_bf16]", "test_d"),
        *("test_e[cpu-fwd-fp16-eager]", "test_e[cpu-bwd-fp32-eager]"),
    ]


def test_a_flag_narrows_named_values_and_supplies_unnamed_ones(run, sample):
    ran = run(
        sample("narrowed_axes"),
        "--accel-precision= BFloat16, fp64",
    )
    assert ran.outcomes() == {
        "test_named[cpu-bf16]": "passed",
        "test_excluded[cpu-fp32]": "skipped",
        "test_unnamed[cpu-bf16]": "passed",
        "test_unnamed[cpu-fp64]": "passed",
        "test_elsewhere[cuda]": "skipped",
    }


def test_a_case_carries_only_its_own_modes_marker(run, sample):
    ran = run(
        sample("stacked_modes"),
        "-m",
        "bwd",
    )
    assert list(ran.passes(2).tests) == ["test_both[cpu-bwd-fp32-eager]", "test_module[cpu-bwd-fp32-eager]"]


def test_the_closest_marker_wins_keyword_by_keyword(run, sample):
    ran = run(sample("closest_marker"))
    assert list(ran.passes(1).tests) == ["test_a[cpu-bwd-bf16-eager]"]


def test_the_users_own_device_parameter_becomes_the_cases(run_once, sample):
    run_once(sample("own_device")).passed("test_parameter[fwd-fp32-eager-cpu]")


def test_the_users_own_device_fixture_becomes_the_cases(run_once, sample):
    assert run_once(sample("own_device")).figures("test_fixture")["precision"] == "fp32"


def test_a_device_fixture_that_gives_no_device_fails(run_once, sample):
    run_once(sample("own_device")).fails("test_bad", "'phone' is not a device")


def test_a_unittest_gets_one_case_and_keeps_its_id(run, sample):
    ran = run(sample("unittest_case"))
    assert list(ran.passes(1).tests) == ["test_a"]


@pytest.mark.parametrize(
    ("marker", "phrase"),
    [
        ("accel(mode='sideways')", "choose from fwd, bwd, fwd_bwd"),
        ("accel(presicion='bf16')", "its keywords are device, mode, precision"),
        ("accel('cpu')", "does not take 'cpu'"),
        ("accel(device='cdua')", "'cdua' is not a device"),
        ("accel(compile='inducter')", "is not a compile backend; choose from eager, default"),
        ("accel(mode=[])", "it is empty"),
        ("spmd(a=-1, b=-1)", "one of which may be -1"),
        ("accel_budget(speed=1)", "does not take speed="),
        ("accel_budget(time='soon')", "'soon' is not a time"),
        ("accel_budget", "has no limit"),
    ],
)
def test_a_bad_marker_is_refused_before_any_test_runs(run, marker, phrase):
    run(f"def test_first(): pass\n@pytest.mark.{marker}\ndef test_a(accelbench): pass").refuses(phrase)


def test_markers_on_a_parameter_count(run, sample):
    ran = run(sample("marked_parameter"))
    assert ran.outcomes() == {"test_a[cpu-fwd-fp32-eager-1]": "passed", "test_a[cpu-bwd-fp32-eager-2]": "failure"}

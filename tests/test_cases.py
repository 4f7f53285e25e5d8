import pytest


def test_ids_name_the_resolved_axes_before_the_tests_own(run):
    ran = run(
        """
        @pytest.mark.accel(mode=["fwd", "bwd"], compile=["eager", "default"])
        @pytest.mark.parametrize("tokens", [256])
        def test_a(accelbench, tokens): pass
        def test_b(device): pass
        @pytest.mark.accel(precision=["BF16", "amp"])
        def test_c(precision): pass
        @pytest.mark.bwd
        def test_d(): pass
        @pytest.mark.accel(mode=["fwd", "bwd"], precision={"fwd": "float16"})
        def test_e(accelbench): pass
        """,
        "--collect-only",
        "-q",
    )
    assert [line.partition("::")[2] for line in ran.output.splitlines() if "::" in line] == [
        *(f"test_a[cpu-{mode}-fp32-{compiler}-256]" for mode in ("fwd", "bwd") for compiler in ("eager", "inductor")),
        *("test_b[cpu]", "test_c[cpu-bf16]", "test_c[cpu-amp_bf16]", "test_d"),
        *("test_e[cpu-fwd-fp16-eager]", "test_e[cpu-bwd-fp32-eager]"),
    ]


def test_a_flag_narrows_named_values_and_supplies_unnamed_ones(run):
    ran = run(
        """
        @pytest.mark.accel(precision=["fp32", "bf16"])
        def test_named(precision): pass
        @pytest.mark.accel(precision="fp32")
        def test_excluded(precision): pass
        def test_unnamed(precision): pass
        @pytest.mark.accel(device="cuda")
        def test_elsewhere(device): pass
        """,
        "--accel-precision= BFloat16, fp64",
    )
    assert ran.outcomes() == {
        "test_named[cpu-bf16]": "passed",
        "test_excluded[cpu-fp32]": "skipped",
        "test_unnamed[cpu-bf16]": "passed",
        "test_unnamed[cpu-fp64]": "passed",
        "test_elsewhere[cuda]": "skipped",
    }


def test_a_case_carries_only_its_own_modes_marker(run):
    ran = run(
        """
        pytestmark = pytest.mark.bwd
        def go(accelbench): accelbench(torch.sin, torch.ones(2))
        @pytest.mark.fwd
        @pytest.mark.bwd
        class TestStacked:
            def test_both(self, accelbench): go(accelbench)
            @pytest.mark.fwd_bwd
            def test_closest(self, accelbench): go(accelbench)
        def test_module(accelbench): go(accelbench)
        """,
        "-m",
        "bwd",
    )
    assert list(ran.passes(2).tests) == ["test_both[cpu-bwd-fp32-eager]", "test_module[cpu-bwd-fp32-eager]"]


def test_the_closest_marker_wins_keyword_by_keyword(run):
    ran = run("""
        pytestmark = pytest.mark.accel(mode="bwd", precision="fp64")
        @pytest.mark.accel(precision="bf16")
        def test_a(accelbench):
            case = accelbench.case
            assert (case.device.type, case.mode, case.precision, case.size) == ("cpu", "bwd", "bf16", "small")
            with pytest.raises(AttributeError):
                case.mode = "fwd"
            accelbench(torch.sin, torch.ones(2))
    """)
    assert list(ran.passes(1).tests) == ["test_a[cpu-bwd-bf16-eager]"]


def test_the_users_own_device_becomes_the_cases(run):
    ran = run("""
        @pytest.mark.parametrize("device", ["cpu"])
        def test_parameter(accelbench, device):
            assert device == "cpu" and accelbench(torch.sin, torch.ones(2)).output.is_cpu
        class TestFixture:
            @pytest.fixture
            def device(self, request): return "phone" if "bad" in request.node.name else torch.device("cpu")
            def test_fixture(self, accelbench, device): accelbench(torch.sin, torch.ones(2))
            def test_bad(self, accelbench, device): pass
    """)
    assert ran.outcomes()["test_parameter[fwd-fp32-eager-cpu]"] == "passed"
    assert ran.figures("test_fixture")["precision"] == "fp32"
    ran.fails("test_bad", "'phone' is not a device")


def test_a_unittest_gets_one_case_and_keeps_its_id(run):
    ran = run("""
        import unittest
        @pytest.mark.bwd
        class TestOld(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.donated = torch._functorch.config.donated_buffer
            @pytest.fixture(autouse=True)
            def _ours(self, device, accel_metrics): self.device, self.metrics = device, accel_metrics
            def test_a(self):
                self.assertEqual((self.device.type, self.donated), ("cpu", False))
                self.metrics.assert_compiles(equals=0)
    """)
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


def test_markers_on_a_parameter_count(run):
    ran = run("""
        marks = [pytest.mark.bwd, pytest.mark.accel_budget(ops=0)]
        @pytest.mark.parametrize("n", [1, pytest.param(2, marks=marks)])
        def test_a(accelbench, n): accelbench(torch.sin, torch.ones(n))
    """)
    assert ran.outcomes() == {"test_a[cpu-fwd-fp32-eager-1]": "passed", "test_a[cpu-bwd-fp32-eager-2]": "failure"}

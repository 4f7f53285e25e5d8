"""A device that torch knows, and that the plugin has no code for."""

import pytest
from nested import inner_tests

FAILURES = {
    "test_on_the_host": "ran on cpu, but this case is on fakedev",
    "test_not_waited_for": "ran on fakedev:0, but this case is on cpu",
    "test_memory": "Out of memory on fakedev",
}


@pytest.fixture
def ran(run_once, sample, fakedev):
    flags = [flag for flag in fakedev if flag != "--accel=fakedev"]
    return run_once(sample("third_party"), *flags, "--accel-verify", fresh=True)


@pytest.mark.parametrize("name", inner_tests(__file__, "third_party", but=FAILURES))
def test_it_is_found_waited_for_and_counted(ran, name):
    ran.passed(name)


@pytest.mark.parametrize("name", FAILURES)
def test_a_case_that_goes_wrong_fails_with_the_cause(ran, name):
    ran.fails(name, FAILURES[name])


def test_its_rows_have_its_name_and_the_full_size(ran):
    figures = ran.figures("test_waits[fakedev-fwd-fp32-eager]")
    assert (figures["device_name"], figures["size"]) == ("Fake Device 9000", "full")


def test_its_results_are_checked_against_the_cpu(ran):
    assert ran.figures("test_waits[fakedev-fwd-fp32-eager]")["checked"] == ["the reference", "its eager run on cpu"]


def test_a_device_that_cannot_wait_is_an_error(run, fakedev, monkeypatch):
    monkeypatch.setenv("FAKEDEV_CANNOT_WAIT", "1")
    run("def test_a(accelbench): accelbench(int)", *fakedev, fresh=True).fails("test_a", "offers no way to wait")


def test_a_vendor_can_supply_the_wait(run, fakedev, monkeypatch, pytester):
    monkeypatch.setenv("FAKEDEV_CANNOT_WAIT", "1")
    pytester.makeconftest("""
        import scripted
        from pytest_accelbench import Backend
        class Vendor(Backend):
            def wait(self, results=None): scripted.spend(0.5)
        def pytest_accel_backends(): return [Vendor("fakedev")]
    """)
    ran = run("def test_a(accelbench): accelbench(int)", *fakedev, "--benchmark-timer=scripted.clock", fresh=True)
    assert ran.passes(1).figures("test_a")["median"] == 0.5

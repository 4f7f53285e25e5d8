"""Installing the plugin changes nothing, and what it sets is put back."""

import re

import pytest
import torch
import torch._functorch.config


@pytest.mark.versions
def test_a_suite_that_does_not_use_it_is_unchanged(pytester, sample):
    pytester.makepyfile(
        earlier="import pytest\n@pytest.fixture\ndef mesh(): return 'theirs'", test_it=sample("other_suite").read_text()
    )
    outputs = []
    for flags in ([], ["-p", "no:accelbench"]):
        result = pytester.runpytest_subprocess("-p", "earlier", "-v", "--no-header", *flags)
        result.assert_outcomes(passed=4)
        outputs.append(result.outlines[:-1])
    assert outputs[0] == outputs[1]


def test_without_torch_it_says_what_to_install(run, pytester):
    pytester.makeconftest("import sys\nsys.modules['torch'] = None")
    run("def test_a(device): pass", fresh=True, prelude="").refuses("pip install torch")


@pytest.mark.versions
def test_a_run_says_its_device_precision_policy_and_versions(run):
    assert re.search(r"cpu: .+; auto precision is fp32; torch 2\.", run("def test_a(device): pass").prose)


@pytest.mark.parametrize("before", ["", "torch.backends.cuda.matmul.fp32_precision = 'tf32'"])
def test_settings_are_put_back_even_after_a_failure(run, sample, pytester, before):
    if before and torch.__version__ < "2.9":
        pytest.skip("this torch has only the older switch")
    pytester.makeconftest(f"import torch\n{before}")
    run(sample("settings"), fresh=True).fails("test_fails", "KeyError: 'as planned'").passed("test_after")


@pytest.fixture
def donates():
    """The setting as a fixture sees it, which must be the same at set-up and at teardown."""
    before = torch._functorch.config.donated_buffer
    yield before
    assert torch._functorch.config.donated_buffer == before


@pytest.mark.fwd_bwd
def test_a_backward_case_turns_donation_off(donates):
    assert donates is False


@pytest.mark.fwd
def test_a_forward_case_leaves_donation_on(donates):
    assert donates is True


@pytest.mark.accel(mode="bwd", donated_buffer=True)
def test_a_backward_case_can_keep_donation_on(donates):
    assert donates is True


def test_an_unmarked_test_leaves_donation_on(donates):
    assert donates is True


@pytest.mark.versions
def test_a_case_draws_the_same_numbers_whichever_ran_first(run, sample):
    run(sample("seeds")).passes(2)


def test_no_tensor_outlives_its_test(run, sample):
    run(sample("released_tensors")).passes(5)


@pytest.mark.parametrize("imports", ["", "from pytest_accelbench import AccelBench\n"])
def test_an_older_torch_gets_one_clear_message(run, pytester, imports):
    (pytester.mkdir("torch-2.5.1.dist-info") / "METADATA").write_text("Name: torch\nVersion: 2.5.1+cpu\n")
    ran = run(f"{imports}def test_a(device): pass\ndef test_b(accelbench): pass", "-rN", fresh=True, prelude="")
    assert ran.status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERRUPTED)
    assert ran.output.count("needs torch 2.6 or newer, and this is torch 2.5.1+cpu") == 1, ran.output

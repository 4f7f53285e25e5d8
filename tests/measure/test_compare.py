"""Several implementations in one test: their turns, rows, failures and weights."""

import pytest
import scripted
import torch

from pytest_accelbench import AccelError


def costing(seconds, calls):
    return lambda x: calls.append(seconds) or scripted.spend(seconds) or x + 1


@pytest.mark.benchmark(timer=scripted.clock)
def test_each_speedup_is_over_the_first_implementation(accelbench):
    measured = accelbench.compare({"slow": costing(0.004, []), "fast": costing(0.001, [])}, torch.ones(2))
    assert measured["slow"].speedup == 1
    assert (measured["fast"].speedup, *measured["fast"].speedup_interval) == pytest.approx((4, 4, 4))


@pytest.mark.benchmark(timer=scripted.clock)
def test_implementations_take_turns(accelbench):
    calls = []
    accelbench.using(check=False).compare({"slow": costing(0.004, calls), "fast": costing(0.001, calls)}, torch.ones(2))
    assert set(calls[-2:]) == set(calls[-4:-2]) == set(calls[-6:-4]) == {0.004, 0.001}


def absent(x):
    pytest.skip("not installed")


def test_without_the_first_implementation_there_is_no_speedup(accelbench):
    measured = accelbench.compare({"absent": absent, "a": torch.sin}, torch.ones(2))
    assert list(measured) == ["a"]
    assert measured["a"].speedup is None


def test_a_comparison_skips_if_every_implementation_does(accelbench):
    with pytest.raises(pytest.skip.Exception, match="not installed"):
        accelbench.compare({"absent": absent}, torch.ones(2))


@pytest.mark.versions
@pytest.mark.accel(mode="fwd_bwd", compile=["eager", "aot_eager"])
@pytest.mark.parametrize("with_reference", [False, True])
def test_modules_get_the_first_ones_or_the_references_weights(accelbench, with_reference):
    first, second, reference = (torch.nn.Linear(4, 4) for _ in range(3))
    before, x = second.weight.clone(), torch.randn(4)
    training = accelbench.using(optimizer=lambda each: torch.optim.SGD(each, 0.1))
    measured = training.using(reference=reference if with_reference else None).compare({"a": first, "b": second}, x)
    torch.testing.assert_close(measured["b"].output, (reference if with_reference else first)(x))
    assert second.weight.equal(before)
    assert measured["a"].counts == measured["b"].counts


def test_unchecked_implementations_keep_their_own_weights(accelbench):
    whole, pruned = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    for parameter in pruned.parameters():
        torch.nn.init.zeros_(parameter)
    measured = accelbench.using(check=False).compare({"whole": whole, "pruned": pruned}, torch.ones(4))
    assert measured["whole"].output.any()
    assert not measured["pruned"].output.any()
    assert measured["pruned"].speedup > 0


def test_implementations_must_agree_by_default(accelbench):
    with pytest.raises(AccelError, match="disagrees"):
        accelbench.compare({"sin": torch.sin, "cos": torch.cos}, torch.ones(4))


@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
def test_check_takes_only_a_bool(accelbench):
    with pytest.raises(AccelError, match="choose from True, False"):
        accelbench.using(check="no")


@pytest.fixture
def ran(run_once, sample):
    return run_once(sample("comparisons"), "--accel-speedup")


def keys_of(ran, test):
    prefix = f"test_it.py::{test}[cpu-fwd-fp32-eager]::"
    return [row["fullname"].removeprefix(prefix) for row in ran.rows.values() if row["fullname"].startswith(prefix)]


def test_each_implementation_gets_a_row(ran):
    assert keys_of(ran.passed("test_unchecked"), "test_unchecked") == ["sin", "cos"]


def test_one_that_fails_loses_only_its_own_row(ran):
    ran.fails("test_fails", "disagrees with 'a'", "In the implementation 'wrong'", "'late' failed too")
    assert keys_of(ran, "test_fails") == ["a", "b"]


def test_one_that_skips_loses_only_its_own_row_and_is_named(ran):
    assert keys_of(ran.passed("test_skips"), "test_skips") == ["a"]
    assert "::absent was skipped: not installed" in ran.output


def test_unchecked_rows_say_so(ran):
    for key in ("sin", "cos"):
        saved = ran.figures(f"test_unchecked[cpu-fwd-fp32-eager]::{key}")
        assert (saved["checked"], "unchecked" in saved["flags"]) == ([], True)
    assert "unchecked" in ran.output.replace("test_unchecked", "")


def test_the_speedup_flag_says_when_nothing_was_compiled(ran):
    assert "leaves out tests that compile nothing" in ran.prose

"""Telling a wrong time from a noisy one."""

import random

import pytest

from pytest_accelbench._util.contention import Contention
from pytest_accelbench.conformance.ratios import check_ratio


@pytest.fixture
def outcome(monkeypatch):
    def outcome(truth, noise=0.0, seed=0, *, waited=0.0, seconds=0.01, exact=False):
        """The machine's speed moves by 40% every ten readings, and each reading has noise of its own."""
        monkeypatch.setattr(Contention, "share", lambda self: waited)
        luck, readings = random.Random(seed), iter(range(1000))

        def reading(work):
            return work * seconds * (1 + 0.4 * (next(readings) // 10 % 2)) * luck.lognormvariate(0, noise)

        try:
            check_ratio(lambda: reading(truth), lambda: reading(1), (0.8, 1.25), "a fetch", exact=exact)
        except pytest.fail.Exception:
            return "failed"
        except pytest.skip.Exception as error:
            return str(error).partition(":")[0]
        return "passed"

    return outcome


@pytest.mark.parametrize(
    ("truth", "noise", "outcomes"),
    [
        (1, 0.05, {"passed"}),
        (0.85, 0.5, {"passed", "inconclusive"}),
        (0.5, 0.1, {"failed"}),
        (2, 0.1, {"failed"}),
        (0.5, 1, {"failed", "inconclusive"}),
    ],
)
def test_noise_makes_a_verdict_inconclusive_and_not_wrong(outcome, truth, noise, outcomes):
    assert {outcome(truth, noise, seed) for seed in range(200)} <= outcomes


def test_only_a_gross_error_fails_while_others_take_the_cores(outcome):
    assert [outcome(truth, waited=0.5) for truth in (1, 2, 0.001)] == ["passed", "inconclusive", "failed"]


def test_overheads_excuse_only_a_reading_that_has_them(outcome):
    assert [outcome(0.75), outcome(1, seconds=1e-5)] == ["inconclusive", "inconclusive"]
    assert [outcome(0.75, exact=True), outcome(1, seconds=1e-5, exact=True)] == ["failed", "passed"]

"""The ways in which a check ends, other than by passing."""

from typing import NoReturn

import pytest

__tracebackhide__ = True

LACKING = "lacking"
INCONCLUSIVE = "inconclusive"


def fail(why: str) -> NoReturn:
    pytest.fail(why, pytrace=False)


def lacking(why: str) -> NoReturn:
    """The device does not have the ability that is checked."""
    pytest.skip(f"{LACKING}: {why}")


def inconclusive(why: str) -> NoReturn:
    """The machine was too noisy to tell right from wrong."""
    pytest.skip(f"{INCONCLUSIVE}: {why}")


def first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0]

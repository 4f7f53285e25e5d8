"""Figures that can be worked out by hand."""

import pytest

from . import probes
from .subject import Subject


def test_peak_memory(subject: Subject) -> None:
    subject.report(probes.peak_memory(subject))


def test_transfers(subject: Subject) -> None:
    subject.report(probes.transfers(subject))


@pytest.mark.parametrize("call", probes.COUNTED)
def test_flops(subject: Subject, call: str) -> None:
    subject.report(probes.flops(subject, call))

"""Markers for a project whose `accel_markers` is `bwd` alone."""

import os
import random

import pytest


@pytest.mark.bwd
def test_ours():
    assert random.random() == random.Random(0).random(), "not seeded as a case"


@pytest.mark.spmd
@pytest.mark.fwd_bwd
def test_theirs(accelbench):
    assert "RANK" not in os.environ
    assert accelbench.case.mode == "fwd"
    accelbench(int)

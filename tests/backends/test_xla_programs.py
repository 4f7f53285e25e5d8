"""On XLA, a row's figures are those of the program that its case asks for."""

import re

import pytest

pytestmark = pytest.mark.xla


def test_fp32_and_tf32_each_run_their_own_program(run, sample):
    ran = run(sample("xla_programs"), "--accel=xla", "--accel-profile=out", fresh=True).passes(4)
    programs = sorted((ran.folder / "out").glob("*.hlo.txt"))  # fp32 first.
    levels = [re.findall(r"operand_precision=\{(\w+)", program.read_text()) for program in programs]
    assert levels == [["highest"], ["highest"], ["high"], ["high"]]


def test_a_scan_counts_for_each_turn_or_is_unknown(run, sample):
    run(sample("xla_loops"), "--accel=xla", "--accel-device-count=2", "--accel-profile=out", fresh=True).passes(1)

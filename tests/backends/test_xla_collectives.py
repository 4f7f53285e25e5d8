"""Collectives in the text of a program, which needs no torch_xla."""

import pytest

from pytest_accelbench.backends.xla.collectives import collectives_in

PROGRAM = """HloModule step, is_scheduled=true

%add (a: f32[], b: f32[]) -> f32[] {
  ROOT %sum = f32[] add(%a, %b)
}

%layer.1 (x: (s64[], f32[4])) -> (s64[], f32[4]) {
  %sum.1 = f32[4]{0} all-reduce(%x), to_apply=%add
}

%wrapped (x: f32[4]) -> f32[8] {
  ROOT %whole = f32[8]{0} all-gather(%x), dimensions={0}
}

ENTRY %main (x: f32[4]) -> f32[8] {
  %start = ((f32[4]{0}), f32[8]{0}) async-start(%x), calls=%wrapped
  %done = f32[8]{0} async-done(%start), calls=%wrapped
  %result = (s64[], f32[4]{0}) INSTRUCTION
}
"""


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        (
            'while(%x), condition=%add, body=%layer.1, backend_config={"known_trip_count":{"n":"12"}}',
            {"all_gather": 1, "all_reduce": 12},
        ),
        ("call(%x), to_apply=%layer.1", {"all_gather": 1, "all_reduce": 1}),
        ("while(%x), condition=%add, body=%add", {"all_gather": 1}),
        ("while(%x), condition=%add, body=%layer.1", None),
        ("conditional(%i, %x, %x), branch_computations={%add, %layer.1}", None),
        ("call(%x), to_apply=%missing", None),
    ],
)
def test_a_collective_counts_as_often_as_it_runs_or_is_unknown(instruction, expected):
    assert collectives_in(PROGRAM.replace("INSTRUCTION", instruction)) == expected

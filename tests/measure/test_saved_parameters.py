import pytest


@pytest.mark.versions
def test_parameters_are_saved_small_and_readable(run, sample):
    ran = run(sample("awkward_parameters")).passes(1)
    (params,) = (row["params"] for row in ran.rows.values())
    assert params.pop("text").startswith("x" * 100 + "... (100000 characters")
    assert {name: params[name] for name in params.keys() - {"device", "mode", "precision", "compile"}} == {
        "dtype": "torch.bfloat16",
        "number": 8,
        "tensor": "float32[2, 3]",
        "function": "relu",
        "long": "list of 100000: 0, 1, 2, ...",
        "nested": {"[1, 2]": ["device(type='cpu')", "inf"]},
        "shape": [2, 3],
        "member": "Kind.A",
        "object": "<test_it.Plain object>",
    }

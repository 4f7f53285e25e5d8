import json

import torch

from pytest_accelbench.measure.reallocation import held_by, reallocator


def test_peak_memory_and_flops_are_the_calls_own(run):
    run("""
        import torch.nn.functional as F
        MIB = 2**20
        def test_peak(accelbench):
            def fn(x):
                a, b = x + 1, x + 2  # 4 MiB each.
                return (a * b).sum()  # A third, briefly.
            earlier = torch.ones(20 * MIB)
            assert accelbench(fn, torch.ones(MIB)).peak_memory == pytest.approx(12 * MIB, rel=0.001)
        @pytest.mark.bwd
        def test_backward_alone(accelbench):
            assert accelbench(torch.relu, torch.ones(MIB)).peak_memory == 4 * MIB
        @pytest.mark.accel(mode=["fwd", "bwd", "fwd_bwd"], compile=["eager", "aot_eager"])
        def test_flops(accelbench):
            measured = accelbench(torch.matmul, torch.ones(8, 16), torch.ones(16, 4))
            assert measured.flops == 2 * 8 * 16 * 4 * {"fwd": 1, "bwd": 2, "fwd_bwd": 3}[accelbench.case.mode]
            assert measured.tflops == measured.flops / measured.median / 1e12 and measured.gbps is None
        def test_attention(accelbench):
            q = torch.ones(1, 2, 8, 4)
            assert accelbench(F.scaled_dot_product_attention, q, q, q).flops == 2 * 2 * 2 * 8 * 8 * 4
        def test_inference_mode(accelbench):
            with torch.inference_mode():
                assert accelbench(F.linear, torch.ones(2, 2), torch.ones(2, 2)).flops == 16
        def test_compiled_by_the_user(accelbench):
            runs = []
            fn = torch.compile(lambda x: x @ x, backend=lambda graph, _: lambda x: runs.append(1) or graph(x))
            measured = accelbench(fn, torch.ones(2, 2))
            assert measured.flops == 16 and len(runs) > len(measured.samples)
        @pytest.mark.parametrize("fn", [torch.sin, lambda x: torch.linalg.inv(x @ x)], ids=["none", "partly"])
        def test_unknown(accelbench, fn): assert accelbench(fn, torch.eye(2)).flops is None
        def test_out_dtype():
            from pytest_accelbench.backends.work import Work
            from pytest_accelbench.measure.operators import OperatorCounter
            x = torch.ones(2, 2)
            counter = OperatorCounter(Work(int), None)
            counter._seen(torch.ops.aten.addmm.default, (x, x, x, torch.float32), {}, x)  # Only CUDA runs this form.
            assert counter.flops == 16
        def test_declared(accelbench):
            measured = accelbench.using(flops=7, bytes="1KiB")(int)
            assert measured.flops == 7 and measured.gbps == 1024 / measured.median / 1e9
    """).passes(15)


def test_profiles_have_safe_and_unique_names(run, pytester):
    source = """
        @pytest.mark.parametrize("text", ["../a/b", "..\\\\a:b", "x" * 400, "$(é)"])
        def test_a(accelbench, text): accelbench(torch.sin, torch.ones(2))
    """
    run(source, "--accel-profile=out/profiles").passes(4)
    files = list((pytester.path / "out/profiles").iterdir())
    assert len(files) == 8
    for file in files:
        assert file.name.isascii()
        assert len(file.name) < 130
        assert "aten::sin" in file.read_text()
        assert file.suffix == ".txt" or json.loads(file.read_text())["traceEvents"]


def test_reallocating_moves_memory_and_keeps_values_strides_and_sharing():
    model, x, captured = torch.nn.Linear(4, 4), torch.randn(4, 8), torch.randn(3)
    view = x[:, ::2]
    tensors = held_by(lambda: captured, (model, x, view))
    before = [(each.data_ptr(), each.stride(), each.tolist()) for each in tensors]
    assert len(tensors) == 5
    with reallocator(tensors) as move:
        move()
        for each, (address, stride, values) in zip(tensors, before, strict=True):
            assert each.data_ptr() != address
            assert (each.stride(), each.tolist()) == (stride, values)
        assert view.data_ptr() == x.data_ptr()
    assert [each.data_ptr() for each in tensors] == [address for address, _, _ in before]


def test_sparse_operands_get_no_dense_flops(run):
    run("""
        @pytest.mark.filterwarnings("ignore:Sparse")
        @pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
        @pytest.mark.parametrize("product", [torch.mm, torch.sparse.mm, lambda a, b: torch.addmm(b, a, b)])
        def test_a(accelbench, layout, product):
            assert accelbench(lambda a, b: product(a, b) @ b, torch.eye(8).to_sparse(layout=layout), torch.eye(8)).flops is None
    """).passes(6)


def test_parameters_are_saved_small_and_readable(run):
    ran = run("""
        import enum, numpy
        class Plain: pass
        VALUES = {
            "dtype": torch.bfloat16, "number": numpy.int64(8), "tensor": torch.ones(2, 3), "function": torch.relu,
            "long": list(range(10**5)), "nested": {(1, 2): [torch.device("cpu"), float("inf")]}, "shape": (2, 3),
            "member": enum.Enum("Kind", "A").A, "object": Plain(), "text": "x" * 10**5,
        }
        @pytest.mark.parametrize(list(VALUES), [list(VALUES.values())], ids=["all"])
        def test_a(accelbench, dtype, number, tensor, function, long, nested, shape, member, object, text): accelbench(int)
    """).passes(1)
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


def test_each_gradient_of_a_grouped_convolution_costs_what_forward_does(run):
    run("""
        @pytest.mark.bwd
        @pytest.mark.parametrize("kind, positions", [(torch.nn.Conv1d, 8), (torch.nn.ConvTranspose1d, 10)])
        @pytest.mark.parametrize("frozen", [False, True])
        def test_a(accelbench, kind, positions, frozen):
            forward = 2 * positions * 4 * 6 * 3 // 2
            layer = kind(4, 6, 3, groups=2).requires_grad_(not frozen)
            assert accelbench(layer, torch.randn(1, 4, 10)).flops == forward * (1 if frozen else 2)
    """).passes(4)

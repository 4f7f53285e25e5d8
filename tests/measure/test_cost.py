import itertools
import json
from unittest import mock

import pytest
import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import flop_registry

from pytest_accelbench.backends.base import Backend
from pytest_accelbench.backends.work import Work
from pytest_accelbench.count.operators import OperatorCounter
from pytest_accelbench.measure.profiles import own_times
from pytest_accelbench.state import reallocation
from pytest_accelbench.state.reallocation import held_by, reallocator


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
            from pytest_accelbench.count.operators import OperatorCounter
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


def test_a_move_holds_few_old_copies_at_once(monkeypatch):
    monkeypatch.setattr(reallocation, "_KEPT_BYTES", 0)
    tensors, alive, most = [torch.ones(256) for _ in range(8)], [], []
    copy_of = reallocation._copy_of

    def counted(*args):
        alive.append(StorageWeakRef(copy := copy_of(*args)))
        most.append(sum(not each.expired() for each in alive))
        return copy

    monkeypatch.setattr(reallocation, "_copy_of", counted)
    with reallocator(tensors) as move:
        move()
        move()
    assert max(most) == 9


@pytest.mark.parametrize(("free", "scratch", "moved"), [(10**6, 0, 3), (10**5, 0, 2), (10**5, 45_000, 1), (0, 0, 0)])
def test_only_what_fits_is_moved(monkeypatch, free, scratch, moved):
    monkeypatch.setattr(torch.cpu, "mem_get_info", lambda device: (free, 10**9), raising=False)
    tensors = [torch.ones(size, dtype=torch.uint8) for size in (10**5, 10**4, 10**3)]
    before = [each.data_ptr() for each in tensors]
    with reallocator(tensors, scratch) as move:
        move()
        assert [each.data_ptr() not in before for each in tensors] == [False] * (3 - moved) + [True] * moved


def test_a_tensor_stays_if_its_copy_runs_out_of_memory(monkeypatch):
    monkeypatch.setattr(reallocation, "_copy_of", mock.Mock(side_effect=torch.OutOfMemoryError))
    address = (x := torch.ones(4)).data_ptr()
    with reallocator([x]) as move:
        move()
        assert x.data_ptr() == address


def test_a_large_tensor_gets_new_addresses_from_an_allocator_that_reuses_its_blocks(monkeypatch):
    monkeypatch.setitem(reallocation._LARGE, "cpu", reallocation._LARGE["cuda"])
    x, addresses = torch.arange(2.0**19), set()
    view, empty, blocks = x[5::2], torch.empty, itertools.cycle([bytearray(2**22), bytearray(2**22)])

    def from_two_blocks(size, **options):
        return torch.frombuffer(next(blocks), dtype=torch.uint8, count=size) if size > 2**20 else empty(size, **options)

    monkeypatch.setattr(torch, "empty", from_two_blocks)
    monkeypatch.setattr(
        torch.UntypedStorage, "clone", lambda old: from_two_blocks(old.nbytes()).untyped_storage().copy_(old)
    )
    with reallocator([x, view]) as move:
        for _ in range(20):
            move()
            addresses.add(x.data_ptr())
        assert torch.equal(x, torch.arange(2.0**19))
        assert (view.data_ptr(), view.storage_offset()) == (x.data_ptr() + 20, 5)
    assert len(addresses) > 10


def test_a_kernel_counts_once_and_the_hosts_waits_not_at_all():
    def event(name, microseconds, device=DeviceType.CPU, kernels=(), number=0, start=0, **more):
        made = FunctionEvent(
            number, name, 0, start, start + microseconds, device_type=device, use_device="cuda", **more
        )
        for kernel, duration in kernels:
            made.append_kernel(kernel, 0, duration)
        return made

    events = [
        event("(outside operators)", 900, kernels=[("triton_add", 7)], is_user_annotation=True),
        event("(outside operators)", 200, DeviceType.CUDA, is_user_annotation=True),
        event("Activity Buffer Request", 9, kernels=[("gemm", 100)], number=1, start=5),
        event("aten::mm", 20, kernels=[("gemm", 100)], number=1),
        event("Lazy Function Loading", 2, kernels=[("gemm", 100)], number=1, start=15),
        event("cudaDeviceSynchronize", 800),
        *(event(*each, DeviceType.CUDA) for each in [("gemm", 100), ("triton_add", 7), ("replayed", 3)]),
    ]
    assert own_times(events) == {"aten::mm": 100, "triton_add": 7, "replayed": 3}


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch has out_dtype only on a GPU")
def test_products_with_an_out_dtype_are_counted_and_a_failing_formula_is_unknown(monkeypatch):
    x = torch.ones(2, 2, dtype=torch.bfloat16, device="meta")
    work = Work(lambda: (torch.addmm(x, x, x, out_dtype=torch.float32), torch.mm(x, x, out_dtype=torch.float32)))
    assert OperatorCounter(work, Backend("meta")).flops == 32
    monkeypatch.setitem(flop_registry, torch.ops.aten.mm, mock.Mock(side_effect=RuntimeError))
    assert OperatorCounter(work, Backend("meta")).flops is None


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

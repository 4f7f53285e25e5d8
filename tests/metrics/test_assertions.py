"""Each assertion passes when it should, and fails for the right reason."""

import pytest

PRELUDE = """
import pytest, torch
def fails(pattern): return pytest.raises(AssertionError, match=pattern)
"""


def test_dynamo_and_what_the_cpu_cannot_answer(run):
    run(
        """
        def double(x): return x * 2
        def test_compiles(accel_metrics):
            compiled = torch.compile(double, backend="eager")
            compiled(torch.ones(2))
            with accel_metrics.record() as steady:
                compiled(torch.ones(2))
            with accel_metrics.record() as seen:
                compiled(torch.ones(3))
            steady.assert_compiles(equals=0)
            torch._dynamo.utils.counters.clear()
            accel_metrics.assert_compiles(at_least=2, at_most=2)
            with fails(r"expected at most 0, got 1\\n  Dynamo recompiled double \\(test_it.py:\\d+\\): .*size mismatch"):
                seen.assert_compiles(at_most=0)
            with fails("no bound to check"):
                seen.assert_compiles()
        def test_giving_up(accel_metrics):
            compiled = torch.compile(double, backend="eager", dynamic=False)
            for size in range(2, 14):
                compiled(torch.ones(size))
            with fails("gave up and ran eager"):
                accel_metrics.assert_compiles(at_most=100)
        def test_graph_breaks(accel_metrics):
            accel_metrics.assert_graph_breaks(equals=0)
            torch.compile(lambda x: (x + 1, print(end=""), x * 2), backend="eager")(torch.ones(2))
            with fails("graph breaks: expected exactly 0, got 1\\n  .+"):
                accel_metrics.assert_graph_breaks(equals=0)
            with accel_metrics.record() as branching:
                torch.compile(lambda x: x * 2 if x.sum() > 0 else x, backend="eager")(torch.ones(2))
            branching.assert_graph_breaks(equals=1)
        def test_cpu(accel_metrics):
            accel_metrics.assert_no_fallbacks()
            accel_metrics.assert_transfers(to_device=0, to_host="0 MiB")
            with fails("cpu cannot report XLA counters"):
                accel_metrics.assert_counter("CachedCompile", at_most=0)
            with fails("no limit to check"):
                accel_metrics.assert_transfers()
            with fails("given allreduce; choose from all_reduce"):
                accel_metrics.assert_collectives(allreduce=0)
        def test_collectives(accel_metrics, process_group):
            torch.distributed.all_reduce(torch.ones(2))
            accel_metrics.assert_collectives(all_reduce=1, all_gather=0)
            with fails("expected all_gather=1, got all_gather=0, all_reduce=1"):
                accel_metrics.assert_collectives(all_gather=1)
        def test_group_is_gone(): assert not torch.distributed.is_initialized()
        """,
        prelude=PRELUDE,
    ).passes(6)


@pytest.mark.xla
def test_xla_counters(run):
    run(
        """
        import torch_xla, torch_xla.debug.metrics as met
        def step(x):
            y = x.cos() * 3
            torch_xla.sync()
            return y
        def test_names(device, accel_metrics):
            step(torch.ones(2).to(device))
            assert accel_metrics["xla::cos"] == 1 and accel_metrics["OutboundData"] >= 8
            assert accel_metrics["VirtualDeviceUsage"] == accel_metrics["aten::nonzero"] == accel_metrics["Mine"] == 0
            with fails("'CachedCompiles' is not a known counter or metric. Nearest: CachedCompile"):
                accel_metrics.assert_counter("CachedCompiles", at_most=0)
            with fails("not a known"):
                accel_metrics["aten::nonzer0"]
            with fails(r"MarkStep: expected at least 2, got 1\\n  what moved: .*UncachedCompile \\+1"):
                accel_metrics.assert_counter("MarkStep", at_least=2)
            with fails("the count of CompileTime: expected exactly 0, got 1"):
                accel_metrics.assert_metric("CompileTime", of="count", equals=0)
            with fails("is a metric, not a counter"):
                accel_metrics.assert_counter("CompileTime", at_most=0)
            with fails("is a counter, not a metric"):
                accel_metrics.assert_metric("MarkStep", at_most=0)
        def test_recompile(device, accel_metrics):
            step(torch.ones(3).to(device))
            with accel_metrics.record() as seen:
                step(torch.ones(3).to(device))
                step(torch.ones(5).to(device))
            with fails(r"got 1\\n  XLA compiled step \\(test_it.py:\\d+\\) for inputs .*f32\\[5\\]"):
                seen.assert_compiles(equals=0)
            seen.assert_graph_breaks(equals=0)
        def test_clearing(device, accel_metrics):
            step(torch.ones(6).to(device))
            met.clear_all()
            step(torch.ones(7).to(device))
            met.clear_counters()
            compiled = torch.compile(lambda x: x.tan() + x, backend="openxla")
            kept = [compiled(torch.ones(7).to(device)) for _ in range(2)]
            assert accel_metrics["xla::cos"] == 2 and accel_metrics["UncachedCompile"] == 3
            accel_metrics.assert_compiles(equals=3)
            accel_metrics.assert_collectives(all_reduce=0)
        def test_fallbacks(device, accel_metrics):
            x = torch.tensor([1.0, 0.0]).to(device)
            (x + 1).sum().item()
            accel_metrics.assert_no_fallbacks()
            with fails(r"got 1\\n  test_fallbacks \\(test_it.py:\\d+\\) needed a value on the host"):
                accel_metrics.assert_graph_breaks(equals=0)
            library = torch.library.Library("mine", "DEF")
            library.define("op(Tensor x) -> Tensor")
            library.impl("op", torch.neg, "CPU")
            x.nonzero(), torch.ops.mine.op(x)
            accel_metrics.assert_no_fallbacks(allow=["nonzero", "mine::op"])
            with fails("expected none, got 1\\n  mine::op"):
                accel_metrics.assert_no_fallbacks(allow="aten::nonzero")
        def test_a_compile_does_not_replay_fallbacks(device, accel_metrics):
            x = torch.randn(9).to(device)
            kept = torch.compile(lambda x: torch.median(x * 2) + 1, backend="openxla")(x)
            assert accel_metrics["aten::median"] == 1
        def test_transfers(device, accel_metrics):
            x = torch.randn(256).to(device)
            with accel_metrics.record() as seen:
                x.neg().cpu()
            accel_metrics.assert_transfers(to_device="1KiB", to_host=1024, to_host_count=1)
            with fails("bytes to_host: expected at most 0, got 1024\\n.*\\n  to_host: 1 KiB in 1 transfers"):
                seen.assert_transfers(to_host=0)
            with fails("transfers to_host: expected at most 0, got 1"):
                seen.assert_transfers(to_host_count=0)
        """,
        "--accel=xla",
        "-o",
        "accel_counters=Mine",
        fresh=True,
        prelude=PRELUDE,
    ).passes(6)


@pytest.mark.xla
def test_xla_collectives(run):
    run(
        """
        from pytest_accelbench import shard
        pytestmark = pytest.mark.spmd
        def factors(mesh):
            return shard(torch.randn(8, 16), mesh, (None, "data")), shard(torch.randn(16, 8), mesh, ("data", None))
        def test_compiles_it_first(mesh): torch.mm(*factors(mesh)).cpu()
        def test_cache_hit(mesh, accel_metrics):
            a, b = factors(mesh)
            for _ in range(2):
                torch.mm(a, b).cpu()
            accel_metrics.assert_counter("UncachedCompile", equals=0)
            accel_metrics.assert_collectives(all_reduce=2, all_gather=0)
            with fails("expected all_reduce=1, got all_reduce=2"):
                accel_metrics.assert_collectives(all_reduce=1)
        def test_openxla(mesh, accel_metrics):
            a, b = factors(mesh)
            kept = torch.compile(lambda a, b: (a @ b).relu(), backend="openxla")(a, b)
            accel_metrics.assert_collectives(all_reduce=1)
            accel_metrics.assert_counter("VirtualDeviceUsage", equals=2)
        def test_never_computed(mesh, accel_metrics):
            torch.mm(*factors(mesh))
            with fails("no graph was executed"):
                accel_metrics.assert_collectives(all_reduce=0)
        def test_per_call(accelbench, mesh): assert accelbench(torch.mm, *factors(mesh)).counts.collectives == 1
        """,
        "--accel=xla",
        fresh=True,
        prelude=PRELUDE,
    ).passes(5)

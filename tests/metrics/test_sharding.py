"""The same tests, on torch_xla and on DTensor."""

import pytest

SOURCE = """
    import unittest
    from pytest_accelbench import assert_replicated, assert_sharded, shard
    def fails(pattern): return pytest.raises(AssertionError, match=pattern)
    @pytest.mark.spmd(data=2, model=2)
    def test_layouts(mesh):
        tensor = shard(torch.randn(8, 8), mesh, ("data", "model"))
        assert_sharded(tensor, mesh, (0, 1))
        with fails(r"device 1: expected \\[4:8, 0:4\\], holds \\[0:4, 4:8\\]"):
            assert_sharded(tensor, mesh, ("model", "data"))
        with fails("is not replicated"):
            assert_replicated(tensor, mesh)
        uneven = shard(torch.nn.Parameter(torch.randn(7, 3)), mesh, (("data", "model"), None))
        assert_sharded(uneven, mesh, (("data", "model"), None))
        assert isinstance(uneven, torch.nn.Parameter) and uneven.requires_grad
        with fails("not on the mesh|not a DTensor"):
            assert_replicated(torch.ones(2), mesh)
    @pytest.mark.spmd(data=-1, one=1)
    def test_bad_specs(mesh):
        with fails("no axis 'modle'; its axes are data, one"):
            shard(torch.ones(4, 4), mesh, ("modle", None))
        with fails(r"does not fit a tensor of shape \\[4, 4\\]"):
            shard(torch.ones(4, 4), mesh, ("data",))
        with fails("uses a mesh axis twice"):
            shard(torch.ones(4, 4), mesh, ("data", "data"))
        with fails("splits nothing"):
            assert_sharded(shard(torch.ones(4), mesh, (None,)), mesh, ("one",))
    @pytest.mark.spmd
    @pytest.mark.accel(mode="fwd_bwd", precision="bf16")
    def test_timed_work_stays_sharded(accelbench, mesh):
        rows, weights = shard(torch.randn(8, 4), mesh, ("data", None)), shard(torch.randn(4, 4), mesh, (None, None))
        measured = accelbench.using(reference=torch.matmul)(torch.mm, rows, weights)
        assert_sharded(measured.output, mesh, ("data", None))
    @pytest.mark.spmd
    @pytest.mark.accel(precision="fp32")
    def test_memory_is_one_devices(accelbench, mesh):
        assert accelbench(torch.sin, shard(torch.ones(64, 8), mesh, ("data", None))).peak_memory == 16 * 8 * 4
    @pytest.mark.spmd
    class TestOld(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            import os
            assert os.environ.get("XLA_USE_SPMD") or torch.distributed.get_world_size() == 4
        @pytest.fixture(autouse=True)
        def _mesh(self, mesh): self.mesh = mesh
        def test_old(self): assert_sharded(shard(torch.ones(4), self.mesh, ("data",)), self.mesh, ("data",))
    @pytest.mark.spmd(data=3)
    def test_misfit(mesh): pass
    def test_unmarked(mesh): pass
"""
DEVICES = ["cpu", pytest.param("xla", marks=pytest.mark.xla)]


@pytest.mark.parametrize("device", DEVICES)
def test_assertions_see_real_shards(run, device):
    ran = run(SOURCE, f"--accel={device}", "--accel-device-count=4", fresh=device == "xla")
    ran.fails("test_misfit", "spmd(data=3) does not fit 4 devices").fails("test_unmarked", "Add @pytest.mark.spmd")
    assert list(ran.outcomes().values()).count("passed") == 5, ran.output


@pytest.mark.parametrize("device", DEVICES)
def test_one_device_never_passes(run, device):
    source = """
        from pytest_accelbench import assert_replicated, shard
        @pytest.mark.spmd
        def test_a(mesh): assert_replicated(shard(torch.ones(2), mesh, (None,)), mesh)
    """
    run(source, f"--accel={device}", "--accel-device-count=1", fresh=device == "xla").fails("test_a", "has one device")


@pytest.mark.xla
def test_torch_xla_on_ranks_never_passes(run, monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    source = """
        pytestmark = pytest.mark.spmd
        @pytest.mark.parametrize("turn", ["first", "second"])
        def test_xla(turn):
            import torch_xla.debug.metrics
            torch_xla.debug.metrics.clear_all()
            torch.ones(2).to("xla")
        def test_portable(mesh): pass
        @pytest.fixture
        def several():
            torch.ones(2).to("xla")
            pytest.skip("one device")
        def test_skips(several): pass
    """
    ran = run(source, "--accel-device-count=1")
    ran.fails("test_xla[first]", "uses torch_xla", "Pass --accel=xla").fails("test_xla[second]", "Pass --accel=xla")
    ran.fails("test_skips", "Pass --accel=xla")
    assert ran.outcomes()["test_portable[cpu]"] == "passed"

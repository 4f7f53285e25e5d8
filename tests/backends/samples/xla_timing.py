"""Cases on XLA, beside the CPU. They share one runtime, so their order matters."""

import itertools

import pytest
import torch


@pytest.mark.accel(mode=["bwd", "fwd_bwd"])
def test_backward(accelbench, device):
    measured = accelbench.using(reference=torch.matmul)(torch.mm, torch.randn(8, 8), torch.randn(8, 8))
    assert len(measured.grads) == 2
    assert measured.output.device == device


@pytest.mark.accel(device="xla")
class TestXla:
    def test_each_call_runs_its_own_graph(self, accelbench, accel_metrics):
        calls = itertools.count()
        measured = accelbench(lambda x: (next(calls), x @ x)[1], torch.randn(16, 16))
        accel_metrics.assert_metric("ExecuteTime", of="count", at_least=next(calls) - 1)  # Bar the census.
        assert measured.counts.graphs == 1
        assert measured.counts.collectives == 0

    def test_the_graph_log_stays_out_of_timed_work(self, accelbench, accel_metrics):
        accelbench(torch.cos, torch.randn(4))
        with pytest.raises(AssertionError, match=r"the program of \d+ of \d+ executed graphs is not known"):
            accel_metrics.assert_collectives(all_reduce=0)

    @pytest.mark.parametrize("hit", [False, True])
    def test_compile_time(self, accelbench, hit):
        assert (accelbench(torch.tanh, torch.randn(5, 7)).compile_time is None) == hit

    @pytest.mark.accel(mode="fwd_bwd", compile=["eager", "default"])
    def test_training(self, accelbench):
        accelbench.using(optimizer=torch.optim.Adam)(torch.nn.Linear(4, 4), torch.randn(2, 4))

    @pytest.mark.accel(compile=["eager", "default"])
    def test_state_is_restored_and_checked(self, accelbench):
        def step(cache, x):
            cache["keys"] = torch.cat([cache["keys"], x])
            return cache["keys"] * cache["scale"].add_(1)

        cache = {"keys": torch.ones(1), "scale": torch.ones(1)}
        assert accelbench.using(reference=step)(step, cache, torch.ones(1)).output.tolist() == [2, 2]

    def test_dropout(self, accelbench):
        accelbench.using(reference=torch.nn.functional.dropout)(torch.nn.functional.dropout, torch.ones(64))

    def test_remembered(self, accelbench):
        kept = {}
        accelbench.using(reference=torch.neg)(lambda x: kept.setdefault(0, x * 1).neg(), torch.randn(33))

    def test_counts(self, accelbench):
        counts = accelbench(lambda x: x * x.float().sum().item(), torch.randn(4)).counts
        assert (counts.graphs, counts.graph_breaks, counts.bytes_to_host, counts.fallbacks) == (2, 1, 4, 0)

    def test_in_place(self, accelbench, device):
        x = torch.ones(2, dtype=torch.bfloat16).to(device)
        assert accelbench(lambda x: x.mul_(2), x).output.tolist() == [2, 2]
        assert x.tolist() == [1, 1]

    @pytest.fixture(scope="class")
    def pending(self):
        return torch.ones(2).to("xla") * 3

    def test_leaves_a_shared_fixture_pending(self, device, pending):
        pass

    def test_finds_it_whole(self, device, pending):
        assert pending.tolist() == [3, 3]

    @pytest.mark.parametrize("device", ["xla:1"])
    def test_another_index(self, accelbench, accel_metrics, device):
        measured = accelbench(torch.neg, torch.ones(2))
        assert str(measured.output.device) == device
        accel_metrics.assert_metric("ExecuteTime", of="count", at_least=len(measured.samples) + 2)

    @pytest.mark.accel(precision="fp32")
    class TestPeakMemory:
        @pytest.mark.accel(compile=["eager", "default"])
        @pytest.mark.parametrize("hit", [False, True])
        def test_the_output_and_not_the_inputs(self, accelbench, hit):
            assert accelbench(torch.mm, torch.randn(32, 64), torch.randn(64, 16)).peak_memory == 32 * 16 * 4

        def test_a_temporary(self, accelbench):
            inputs = torch.randn(32, 64), torch.randn(64, 128), torch.randn(128, 16)
            assert accelbench(lambda a, b, c: a @ b @ c, *inputs).peak_memory == (32 * 128 + 32 * 16) * 4

        @pytest.mark.accel(mode="bwd")
        def test_a_gradient(self, accelbench):
            assert accelbench(torch.sin, torch.ones(100)).peak_memory == 400

        def test_an_overwritten_input(self, accelbench):
            assert accelbench(lambda x: x.add_(2), torch.ones(100)).peak_memory == 0

        def test_several_graphs(self, accelbench):
            assert accelbench(lambda x: x * x.sum().item(), torch.ones(100)).peak_memory is None

        def test_an_upload(self, accelbench):
            assert accelbench(lambda x: x + torch.ones(100).to(x.device), torch.ones(100)).peak_memory is None

    def test_dropped(self, accelbench):
        accelbench(lambda x: (x @ x, None)[1], torch.randn(4, 4))

    def test_on_the_host(self, accelbench):
        x = torch.ones(2)
        accelbench(lambda: x + x)

    def test_new_shapes(self, accelbench):
        sizes = itertools.count(1)
        accelbench.using(setup=lambda: ((torch.ones(next(sizes)),), {}))(torch.neg)

    def test_memory(self, accelbench):
        accelbench(lambda x: x.expand(2**22, 2**22) * 2, torch.randn(1))

    def test_after(self, accelbench):
        accelbench(torch.sin, torch.randn(4))

"""Compiled against eager, and implementations that are not meant to agree."""

import json

import pytest

# A machine whose speed doubles and halves every 30 ms, and a backend that makes a call take a third of the time.
DRIFTING = """
    def slowness(): return 1 + int(scripted.now / 0.03) % 2
    share = 1
    @torch.library.custom_op("speedup_test::work", mutates_args=())
    def work(x: torch.Tensor, seconds: float) -> torch.Tensor:
        spend(seconds * share * slowness())
        return x + 1
    work.register_fake(lambda x, seconds: torch.empty_like(x))
    def faster(graph, inputs):
        def call(*args):
            global share
            share = 1 / 3
            try: return graph(*args)
            finally: share = 1
        return call
    torch._dynamo.register_backend(faster)
    pytestmark = pytest.mark.accel(compile=["eager", "faster"])
"""


def test_a_compiled_case_is_timed_in_turn_with_its_eager_run(run, pytester):
    ran = run(
        DRIFTING
        + """
    def test_alone(accelbench): accelbench(lambda x: torch.ops.speedup_test.work(x, 3e-3), torch.ones(4))
    def test_compared(accelbench):
        accelbench.compare({"slow": lambda x: torch.ops.speedup_test.work(x, 4e-3), "my::quick": lambda x: torch.ops.speedup_test.work(x, 2e-3)}, torch.ones(4))
    @pytest.mark.accel(compile="eager")
    def test_own(accelbench): accelbench(torch.compile(lambda x: torch.ops.speedup_test.work(x, 3e-3), backend="faster"), torch.ones(4))
    """,
        *("--accel-speedup", "--benchmark-timer=scripted.clock", "--benchmark-min-rounds=41", "--accel-report=r.json"),
    ).passes(5)
    assert ran.figures("test_alone[cpu-fwd-fp32-faster]")["speedup"] == pytest.approx(3)
    assert ran.figures("test_alone[cpu-fwd-fp32-eager]")["speedup"] is None
    quick = ran.figures("test_compared[cpu-fwd-fp32-faster]::my::quick")
    assert (quick["speedup"], quick["eager_speedup"]) == pytest.approx((2, 3))
    summaries = json.loads((pytester.path / "r.json").read_text())["speedups"]
    assert [
        (it["implementation"], it["over"], it["compile"], it["cases"], it["geometric_mean"]) for it in summaries
    ] == [
        (None, "eager", "faster", 4, pytest.approx(3)),
        ("my::quick", "slow", "eager", 1, pytest.approx(2)),
        ("my::quick", "slow", "faster", 1, pytest.approx(2)),
    ]
    assert "faster over eager (cpu, fwd): 3.00x" in ran.output


def test_the_eager_run_leaves_the_tests_state_and_its_checks_alone(run):
    run(
        """
        def decode(query, cache):
            cache.append(query * 2)
            return torch.stack(cache).sum(0)
        @pytest.mark.accel(compile="aot_eager")
        def test_state(accelbench):
            cache = [torch.ones(4)]
            assert accelbench.using(reference=decode)(decode, torch.ones(4), cache).speedup > 0
            assert len(cache) == 1
        @pytest.mark.accel(compile="aot_eager", mode=["bwd", "fwd_bwd"])
        def test_training(accelbench):
            model = torch.nn.Linear(4, 4)
            before = model.weight.clone()
            step = accelbench.using(optimizer=lambda each: torch.optim.SGD(each, lr=0.1))
            assert step(model, torch.ones(2, 4)).speedup > 0
            assert torch.equal(model.weight, before) and model.weight.grad is None
        """,
        "--accel-speedup",
        "--accel-verify",
    ).passes(3)


def test_unchecked_implementations_keep_their_own_weights_and_say_so(run):
    ran = run(
        """
        def models():
            whole, pruned = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
            torch.nn.init.zeros_(pruned.weight), torch.nn.init.zeros_(pruned.bias)
            return {"whole": whole, "pruned": pruned}
        def test_unchecked(accelbench):
            measured = accelbench.using(check=False).compare(models(), torch.ones(4))
            assert measured["whole"].output.any() and not measured["pruned"].output.any()
            assert measured["pruned"].speedup > 0
        def test_checked(accelbench): accelbench.compare({"sin": torch.sin, "cos": torch.cos}, torch.ones(4))
        def test_bad(accelbench): accelbench.using(check="no")
        """,
        "--accel-speedup",
    )
    ran.fails("test_checked", "disagrees").fails("test_bad", "choose from True, False")
    for key in ("whole", "pruned"):
        saved = ran.figures(f"test_unchecked[cpu-fwd-fp32-eager]::{key}")
        assert (saved["checked"], "unchecked" in saved["flags"]) == ([], True)
    assert "unchecked" in ran.output
    assert "leaves out tests that compile nothing" in ran.prose

import pytest

CLOCK = "--benchmark-timer=scripted.clock"


def test_each_mode_times_its_own_part_and_nothing_else(run):
    run(
        """
        class Costly(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                spend(0.001)
                return x * 2
            @staticmethod
            def backward(ctx, grad):
                spend(0.010)
                return grad * 2
        def setup():
            spend(5)
            return (torch.ones(3),), {}
        @pytest.mark.accel(mode=["fwd", "bwd", "fwd_bwd"])
        def test_a(accelbench):
            measured = accelbench.using(setup=setup)(Costly.apply)
            assert measured.median == pytest.approx({"fwd": 0.001, "bwd": 0.010, "fwd_bwd": 0.011}[accelbench.case.mode])
            assert measured.compile_time == 0 and measured.counts.graphs == measured.counts["graph_breaks"] == 0
        """,
        CLOCK,
    ).passes(3)


def test_gradients_never_accumulate_and_are_left_as_found(run):
    run("""
        import collections, dataclasses
        @dataclasses.dataclass(frozen=True)
        class Box:
            value: object
        @pytest.mark.accel(mode=["bwd", "fwd_bwd"])
        def test_a(accelbench):
            model, captured, x = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3), torch.randn(2, 3)
            model.bias.requires_grad_(False)
            model.weight.grad = own = torch.ones(3, 3)
            def fn(module, batch):
                leaf = batch["rows"][0].value
                assert leaf.grad is None
                calls.append((module.weight.grad, captured.weight.grad))
                return {"a": Box(captured(module(leaf))), "b": (leaf.argmax(), "text")}
            calls = []
            measured = accelbench(fn, model, collections.UserDict(rows=[Box(x)]))
            assert len(calls) > 5 and set(calls[1:]) == {(None, None)}
            assert {"args[0].weight", "batch['rows'][0].value"} < set(measured.grads)
            assert "args[0].bias" not in measured.grads
            assert model.weight.grad is own and own.eq(1).all() and x.grad is None and captured.weight.grad is None
    """).passes(2)


def test_what_requires_grad_and_what_flows_back(run):
    run("""
        def product(a, b): return a * b
        @pytest.mark.bwd
        def test_only_the_chosen(accelbench):
            assert list(accelbench(product, torch.ones(2), torch.ones(2, requires_grad=True)).grads) == ["b"]
        @pytest.mark.bwd
        def test_upstream_is_random(accelbench):
            assert accelbench(lambda x: x.softmax(0), torch.randn(8)).grads["x"].abs().max() > 1e-3
        @pytest.mark.bwd
        def test_a_loss_gets_one(accelbench):
            assert accelbench.using(loss=torch.sum)(lambda x: x * 3, torch.ones(2)).grads["x"].tolist() == [3, 3]
        @pytest.mark.accel(mode=["bwd", "fwd_bwd"])
        def test_upstream_survives_being_overwritten(accelbench):
            seen = set()
            def fn(x):
                y = x * 1
                y.register_hook(lambda grad: (seen.add(grad.sum().item()), grad.zero_())[1])
                return y
            accelbench(fn, torch.ones(4))
            assert len(seen) == 1
        def test_forward_has_no_autograd(accelbench):
            accelbench(lambda x: 1 / (not torch.is_grad_enabled() and not x.requires_grad), torch.ones(1).requires_grad_())
            assert torch.is_grad_enabled()
        @pytest.mark.accel(grad=True)
        def test_training_forward(accelbench):
            accelbench(lambda x: 1 / (x * 2).requires_grad, torch.ones(1))
    """).passes(7)


def test_placing_copies_and_keeps_what_is_shared(run):
    run("""
        @pytest.fixture(scope="module")
        def model():
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
            model[2].weight = model[0].weight
            before = {name: value.clone() for name, value in model.state_dict().items()}
            yield model
            torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        @pytest.mark.accel(mode="fwd_bwd", precision=["bf16", "fp32"])
        def test_a(accelbench, precision, model):
            def fn(module, x, same, ids):
                assert module[2].weight is module[0].weight and module.training and x is same
                assert (x.dtype, module[0].bias.dtype, ids.dtype) == (precision.dtype, precision.dtype, torch.int64)
                assert (module is model) == (precision.name == "fp32")
                losses.append(module(x).square().sum())
                return losses[-1]
            x, losses = torch.randn(3, 4), []
            accelbench.using(optimizer=lambda each: torch.optim.SGD(each, 0.01))(fn, model, x, x, ids=torch.arange(2))
            assert losses[-1] < losses[0]
        @pytest.mark.accel(precision="bf16")
        def test_bound_method_and_build(accelbench, precision):
            class Generator(torch.nn.Linear):
                def generate(self, *, prompt): return self(prompt)
            built = accelbench.build(lambda: Generator(2, 2))
            assert built.weight.dtype == precision.cast([torch.ones(1)])[0].dtype == torch.bfloat16
            assert accelbench(Generator(2, 2).generate, prompt=torch.ones(2)).output.dtype == torch.bfloat16
    """).passes(3)


def test_amp_casts_nothing_and_casts_the_weights_on_every_call(run):
    run("""
        @pytest.mark.accel(precision="amp", grad=True)
        def test_a(accelbench, precision):
            with precision:
                measured = accelbench(torch.nn.Linear(64, 64, bias=False), torch.ones(1, 64, dtype=torch.bfloat16))
            assert measured.output.dtype == torch.bfloat16 and measured.peak_memory >= 64 * 64 * 2
    """).passes(1)


def test_what_the_call_changes_is_restored(run):
    run("""
        @pytest.mark.accel(mode=["fwd", "bwd", "fwd_bwd"])
        @pytest.mark.parametrize("how", ["in_place", "behind_torchs_back", "pop"])
        def test_a(accelbench, how):
            def fn(batch):
                x = batch.pop("x") if how == "pop" else batch["x"]
                assert x.tolist() == [1, 1] and x.stride() == (2,)
                if how == "in_place":
                    x.mul_(2)
                if how == "behind_torchs_back":
                    x.data.mul_(2)
                return x * 2
            batch = {"x": torch.ones(4)[::2]}
            assert accelbench(fn, batch).output.tolist() == [2 if how == "pop" else 4] * 2
            assert batch["x"].tolist() == [1, 1]
    """).passes(9)


def test_bad_input_fails_its_own_case_and_stores_nothing(run):
    ran = run("""
        import itertools
        def test_first(accelbench): accelbench(int)
        @pytest.mark.bwd
        def test_no_gradient(accelbench): accelbench(torch.argmax, torch.ones(2))
        def test_twice(accelbench):
            accelbench(int)
            accelbench.using(flops=1)(int)
        @pytest.mark.parametrize("nth", [2, 3, 4, 5, 6])
        def test_nth_call(accelbench, nth):
            calls = itertools.count(1)
            accelbench(lambda: 1 / (next(calls) - nth))
        def test_memory(accelbench): accelbench(torch.empty, 2**50)
        def test_meta(accelbench):
            x = torch.ones(2, device="meta")
            accelbench(lambda: x + x)
        @pytest.mark.benchmark(timer=lambda: 1.0)
        def test_zero(accelbench): accelbench(int)
        @pytest.mark.benchmark(timer=lambda: float("nan"))
        def test_nan(accelbench): accelbench(int)
        def test_setup(accelbench): accelbench.using(setup=lambda: torch.ones(2))(torch.sin)
        def test_later_assertion(accelbench): assert accelbench(int).output
        def test_last(accelbench): accelbench(int)
    """)
    ran.fails("test_no_gradient", "nothing to differentiate").fails("test_twice", "one measurement")
    ran.fails("test_memory", "Out of memory on cpu").fails("test_meta", "ran on meta, but this case is on cpu")
    ran.fails("test_zero", "timer read zero").fails("test_nan", "timer read nan").fails("test_setup", "(args, kwargs)")
    for nth in range(2, 7):
        ran.fails(f"test_nth_call[cpu-fwd-fp32-eager-{nth}]", "ZeroDivisionError")
    assert [name.partition("[")[0] for name in ran.rows] == ["test_first", "test_last"]


def test_compiling_stays_out_of_the_samples(run):
    ran = run("""
        import itertools
        pytestmark = pytest.mark.accel(compile="aot_eager")
        def double(x): return x * 2
        @pytest.mark.parametrize("size", range(2, 12))
        def test_fresh(accelbench, size):
            measured = accelbench(double, torch.ones(size))
            assert measured.compile_time > 0 and measured.counts.graphs == 1
        def test_break(accelbench):
            def broken(x):
                x = x + 1
                print(end="")
                return x * 2
            counts = accelbench(broken, torch.ones(2)).counts
            assert (counts.graphs, counts.graph_breaks) == (2, 1)
        def test_late(accelbench):
            calls = itertools.count()
            accelbench.using(setup=lambda: ((torch.ones(2 + (next(calls) > 7)),), {}))(double)
        def test_limit(accelbench):
            calls = itertools.count()
            accelbench.using(setup=lambda: ((torch.ones(2), str(next(calls))), {}))(lambda x, text: x * len(text + "."))
        def test_untraceable(accelbench):
            hidden = torch.compiler.disable(double)
            accelbench(lambda x: hidden(x), torch.ones(2))
        @pytest.mark.accel(compile="eager")
        def test_suppressed(accelbench):
            with torch._dynamo.config.patch(suppress_errors=True):
                accelbench(torch.compile(double, backend=lambda graph, inputs: 1 / 0), torch.ones(2))
    """)
    ran.fails("test_late", "compiled during the timed samples", "recompiled double", "size mismatch")
    ran.fails("test_limit", "gave up and ran eager", "recompile limit").fails("test_untraceable", "compiled no graph")
    ran.fails("test_suppressed", "its backend failed")
    assert len(ran.rows) == 11, ran.output


@pytest.mark.slow
def test_a_donating_kernel_is_never_served_to_a_backward_case(run, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    run(
        """
        def backward(times):
            x, w = torch.randn(64, 64, requires_grad=True), torch.randn(64, 64, requires_grad=True)
            fn = lambda x, w: ((x @ w).sin() @ w).sum()
            expected, loss = torch.autograd.grad(fn(x, w), x), torch.compile(fn)(x, w)
            for _ in range(times):
                torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=times > 1), expected, rtol=1e-3, atol=1e-2)
        def test_fills_the_cache(): backward(1)
        @pytest.mark.bwd
        def test_twice(): backward(2)
        """,
        fresh=True,
    ).passes(2)

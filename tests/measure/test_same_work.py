"""Every timed call is the call that the test wrote, but for its device and dtype."""

import pytest

PRELUDE = """
import asyncio, collections, functools, io, itertools, random, types
import numpy, pytest, torch
from torch import nn
from pytest_accelbench import AccelError
bf16 = pytest.mark.accel(precision="bf16")
class Box:
    def __init__(self, **held): vars(self).update(held)
def sees(accelbench, fn, *args):
    seen = []
    accelbench(lambda *args: seen.append(fn(*args)), *args)
    assert len(seen) > 5 and all(each == seen[0] for each in seen), seen
    return seen[0]
"""


def test_a_cast_changes_nothing_but_ordinary_floats(run):
    run(
        """
        pytestmark = bf16
        class Tagged(torch.Tensor): pass
        class Scaled(nn.Parameter): pass
        def test_class_and_attachments(accelbench):
            x, w = torch.ones(2).as_subclass(Tagged), Scaled(torch.ones(2))
            w.scale, w.axis, w.grad = torch.ones(1), 1, torch.ones(2)
            def fn(x, w): return type(x), type(w), x.dtype, w.scale.dtype, w.grad.dtype, w.axis
            assert sees(accelbench, fn, x, w) == (Tagged, Scaled, *[torch.bfloat16] * 3, 1)
        def test_attached_to_what_is_not_cast(accelbench):
            w = torch.ones(2).to(torch.float8_e5m2)
            w.scale = torch.ones(1)
            assert sees(accelbench, lambda w: (w.dtype, w.scale.dtype), w) == (torch.float8_e5m2, torch.bfloat16)
            assert w.scale.dtype == torch.float32
        @pytest.mark.filterwarnings("ignore:Sparse")
        @pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.jagged])
        def test_layouts(accelbench, layout):
            x = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=layout) if layout == torch.jagged else torch.eye(2).to_sparse(layout=layout)
            def fn(x): return x.layout, x.dtype, x.values().mul_(2).sum().item()
            assert sees(accelbench, fn, x) == (layout, torch.bfloat16, 2 * x.values().sum().item())
        def test_build(accelbench):
            def factory():
                model = nn.Linear(4, 4)
                model.register_buffer("packed", torch.ones(4).to(torch.float8_e4m3fn))
                model.register_buffer("phase", torch.ones(4, dtype=torch.complex64))
                model.register_buffer("row", model.weight.data[1, ::2])
                model.table, model.weight.tag = torch.ones(2), "kept"
                return model
            model = accelbench.build(factory)
            dtypes = model.packed.dtype, model.phase.dtype, model.table.dtype
            assert dtypes == (torch.float8_e4m3fn, torch.complex64, torch.bfloat16)
            assert (model.row.data_ptr(), model.row.stride(), model.weight.tag) == (model.weight[1].data_ptr(), (2,), "kept")
        def test_a_callable_object(accelbench):
            class Engine(Box):
                def step(self, x): return self.layers[0](x) * self.gain
            engine = Engine(layers=[nn.Linear(2, 2)], gain=torch.ones(2))
            assert accelbench(engine.step, torch.ones(2)).output.dtype == torch.bfloat16
        @pytest.mark.filterwarnings("ignore:.*torch.jit")
        @pytest.mark.parametrize("kind", ["script", "patched", "parametrized", "rnn", "fx"])
        def test_modules_that_resist_copying(accelbench, kind):
            model = nn.GRU(2, 2) if kind == "rnn" else nn.Linear(2, 2)
            if kind == "patched":
                original = model.forward
                model.forward = lambda x: original(x)
            wrap = {"script": torch.jit.script, "parametrized": nn.utils.parametrizations.weight_norm, "fx": torch.fx.symbolic_trace}
            model = wrap.get(kind, lambda model: model)(model)
            assert accelbench(model, torch.ones(1, 2)).output[0].dtype == torch.bfloat16
            assert all(each.dtype == torch.float32 for each in model.parameters())
        def test_a_copy_shares_no_submodule(precision):
            model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
            precision.cast(model).eval()
            assert model[1].training
        def test_views_that_cannot_stay_together(accelbench):
            x = torch.ones(2)
            with pytest.raises(AccelError, match="has to separate"):
                accelbench(lambda x, bits: bits.zero_() + x, x, x.view(torch.int32))
        def test_a_closure_is_flagged(accelbench):
            x = torch.ones(2)
            measured = accelbench(lambda: x + x)
            assert "not cast" in measured.flags and "ran in float32, not bf16" in measured.notes[0]
        """,
        prelude=PRELUDE,
    ).passes(15)


def test_a_compile_of_the_users_survives_a_cast_and_shows_in_the_row(run):
    ran = run(
        """
        class Block(nn.Linear):
            def forward(self, x): return super().forward(x).relu()
        @bf16
        @pytest.mark.parametrize("spelling", ["in_place", "forward", "wrapper", "method", "inner"])
        def test_a(accelbench, spelling):
            model, compile = Block(4, 4), functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
            if spelling == "in_place": model.compile(backend="aot_eager")
            if spelling == "forward": model.forward = compile(model.forward)
            fn = {"wrapper": compile(model), "method": compile(model.forward), "inner": nn.Sequential(compile(model))}.get(spelling, model)
            measured = accelbench.using(reference=fn)(fn, torch.ones(4))
            assert (measured.counts.graphs, measured.output.dtype, model.weight.dtype) == (1, torch.bfloat16, torch.float32)
        """,
        prelude=PRELUDE,
    ).passes(5)
    assert ran.figures("test_a[cpu-fwd-bf16-eager-forward]")["compile"] == "aot_eager"
    assert {row["params"]["compile"] for row in ran.rows.values()} == {"aot_eager"}


def test_every_call_starts_from_the_same_state(run):
    ran = run(
        """
        class Memory(nn.Linear):
            def __init__(self):
                super().__init__(2, 2)
                self.register_buffer("keys", torch.ones(1, 2))
                self.steps, self.log = 0, []
            def forward(self, x):
                assert (len(self.keys), self.steps, self.log, self.bias.sum()) == (1, 0, [], 0) and not hasattr(self, "last")
                self.keys, self.steps, self.last = torch.cat([self.keys, x]), self.steps + 1, x
                self.log.append(x)
                self.bias.data += 1
                return super().forward(self.keys)
        @pytest.mark.accel(mode=["fwd", "bwd", "fwd_bwd"])
        @pytest.mark.parametrize("built", [False, True])
        def test_module(accelbench, built):
            model = accelbench.build(Memory) if built else Memory()
            nn.init.zeros_(model.bias)
            accelbench(model, torch.ones(1, 2))
            model(torch.ones(1, 2))
        @pytest.mark.parametrize("make, use", [
            (lambda: torch.empty(0), lambda out: (out.numel(), torch.ones(3, out=out).numel())),
            (lambda: torch.ones(2, 3), lambda x: x.t_().shape),
            (lambda: numpy.ones(2), lambda x: numpy.add(x, 1, out=x).tolist()),
            (lambda: bytearray(1), lambda x: (x.append(1), len(x))),
            (lambda: collections.deque([1], 3), lambda x: (x.append(len(x)), list(x))),
            (lambda: io.BytesIO(b"abc"), lambda x: x.read(1)),
            (lambda: random.Random(0), lambda x: x.random()),
            (lambda: numpy.random.default_rng(0), lambda x: x.random()),
            (lambda: torch.Generator(), lambda x: torch.rand(1, generator=x).item()),
        ])
        def test_other_state(accelbench, make, use):
            value = make()
            assert sees(accelbench, use, value) == use(make()) == use(value)
        def test_setup_hands_out_the_same_object(accelbench):
            box, sizes = Box(rows=[]), set()
            accelbench.using(setup=lambda: ((box,), {}))(lambda box: sizes.add(len(box.rows)) or box.rows.append(1))
            assert sizes == {0} and box.rows == []
        def test_compared_implementations_do_not_see_each_others_writes(accelbench):
            def reads(x): return x * 2 / (x.sum() == 2).item()
            seen = set()
            accelbench.compare({"reads": lambda x: seen.add(x.sum().item()) or x * 2, "writes": lambda x: x.mul_(2)}, torch.ones(2))
            assert seen <= {2, 1.5}  # As given, and as the second check changes them.
        def test_an_optimizer_in_the_arguments_goes_on(accelbench):
            model, steps = nn.Linear(2, 1), []
            optimizer, before = torch.optim.Adam(model.parameters()), model.weight.clone()
            def train(model, optimizer, x):
                with torch.enable_grad():
                    optimizer.zero_grad()
                    model(x).sum().backward()
                optimizer.step()
                steps.append(optimizer.state[model.weight]["step"].item())
            accelbench(train, model, optimizer, torch.ones(2))
            assert steps[:3] == [1, 2, 3] and not optimizer.state and model.weight.equal(before) and model.weight.grad is None
        def test_the_tests_own_machinery_is_left_alone(accelbench, request, caplog):
            import logging
            accelbench(lambda log, request, unused: log.warning("called"), logging.getLogger("mine"), request, iter([1]))
            assert len(caplog.records) > 5
        @pytest.mark.parametrize("make", [lambda: iter([1, 2]), lambda: (n for n in range(9)), lambda: zip("ab", "cd"), itertools.count])
        def test_iterators(accelbench, make):
            with pytest.raises(AccelError, match=r"advances box.rows \\(a \\w+\\).*setup="):
                accelbench(lambda box: next(box.rows), Box(rows=make()))
        def test_an_iterator_from_setup(accelbench):
            assert accelbench.using(setup=lambda: ((iter([1, 2]),), {}))(sum).output == 3
        """,
        prelude=PRELUDE,
    )
    ran.passes(24)


def test_state_is_restored_in_moved_memory():
    import torch

    from pytest_accelbench.call.precision import Precision
    from pytest_accelbench.call.step import Mode
    from pytest_accelbench.measure.compile.compiler import Compiler
    from pytest_accelbench.measure.compile.warmup import Compiled
    from pytest_accelbench.measure.implementation import Implementation, MeasureConfig
    from pytest_accelbench.measure.timing.sampling import Coordination, SamplingConfig
    from pytest_accelbench.verify.reference import host

    whole, sums, addresses, backend = torch.zeros(4, 4), set(), set(), host()

    def write(slot, whole):
        sums.add(slot.add_(1).sum().item() + whole.sum().item())
        addresses.add(whole.data_ptr())

    mode = Mode("fwd", backend, Precision("fp32", backend))
    config = MeasureConfig(mode, Compiler("eager"), "wall", SamplingConfig(), Coordination())
    implementation = Implementation("", write, ((whole[1], whole), {}), None, config)
    implementation.first()
    implementation.warm(Compiled())
    for _ in range(2):
        implementation.reallocate()
        implementation.time(2)
    implementation.close(())
    assert (sums, whole.any().item()) == ({8}, False)
    assert len(addresses) == 3


def test_lazy_results_are_finished_in_the_timed_span(run):
    run(
        """
        from concurrent.futures import Future
        from scripted import spend
        def work(x):
            spend(0.001)
            return x * 2
        def generator(x):
            yield from (work(x), work(x))
        async def coroutine(x):
            await asyncio.sleep(0)
            return [work(x), work(x)]
        async def stream(x):
            yield work(x)
            yield work(x)
        @pytest.mark.accel(mode=["fwd", "fwd_bwd"])
        @pytest.mark.parametrize("fn", [generator, coroutine, stream, lambda x: map(work, [x, x]), lambda x: {0: work(x), 1: generator(x)}])
        def test_a(accelbench, fn):
            measured = accelbench(fn, torch.ones(2))
            assert measured.median == pytest.approx(0.003 if isinstance(measured.output, dict) else 0.002)
            assert measured.output[0].tolist() == [2, 2]
        def test_endless(accelbench):
            with pytest.raises(AccelError, match="has not ended"):
                accelbench(lambda: (n for n in itertools.count()))
        """,
        "--benchmark-timer=scripted.clock",
        prelude=PRELUDE,
    ).passes(11)


def test_work_that_changes_behind_our_back_is_flagged_or_fails(run):
    ran = run(
        """
        from scripted import spend
        def measure(accelbench, fn, **using):
            calls = itertools.count()
            return accelbench.using(**using)(lambda x: (spend(0.001), fn(x, next(calls)))[1], torch.ones(4))
        def test_grows(accelbench): measure(accelbench, lambda x, n: x.repeat(n + 1).sin())
        def test_vanishes(accelbench): measure(accelbench, lambda x, n: x.sin() if n < 6 else x)
        def test_used_up_at_once(accelbench): measure(accelbench, lambda x, n: [] if n else [x.sin()])
        def test_cached(accelbench):
            cached = functools.cache(torch.sin)
            measure(accelbench, lambda x, n: cached(x))
        def test_changes(accelbench): assert "varying" in measure(accelbench, lambda x, n: x.sin() if n < 6 else x.cos()).flags
        @pytest.mark.parametrize("phase", range(4))
        def test_flushes(accelbench, phase):
            measure(accelbench, lambda x, n: x.sin() if n % 4 == phase else x)
        @pytest.mark.parametrize("phase", range(4))
        def test_fills_and_flushes(accelbench, phase): measure(accelbench, lambda x, n: x.repeat((n + phase) % 4 + 1))
        def test_setup(accelbench): measure(accelbench, lambda x, n: x.repeat(n + 1), setup=lambda: None)
        def test_unseen_kernel(accelbench):
            out, x = torch.zeros(4), torch.ones(4)
            memory = out.numpy()
            assert "idle" not in accelbench(lambda x: (spend(0.001), memory.fill(1), out)[2], x).flags
        def test_steady(accelbench): assert measure(accelbench, lambda x, n: x.sin()).notes == ()
        """,
        "--benchmark-timer=scripted.clock",
        prelude=PRELUDE,
    )
    ran.fails("test_grows", "keeps growing", "setup=").fails("test_vanishes", "vanished", "lost sin((4,))")
    ran.fails("test_used_up_at_once", "later ones none").fails("test_cached", "has stored")
    assert list(ran.outcomes().values()).count("passed") == 12, ran.output
    assert ran.figures("test_changes")["notes"] == ["the work varies: a late call has cos((4,)) in place of sin((4,))"]
    assert "cos((4,)) in place of sin((4,))" in ran.prose


def test_ambient_precision_is_overridden_or_recorded(run):
    ran = run(
        """
        @pytest.mark.accel(precision=["fp32", "keep"])
        def test_autocast(accelbench, precision):
            with torch.autocast("cpu", torch.bfloat16):
                dtype = accelbench(torch.mm, torch.eye(2), torch.eye(2)).output.dtype
                assert torch.is_autocast_enabled("cpu")
            assert dtype == (torch.float32 if precision.name == "fp32" else torch.bfloat16)
        @pytest.mark.accel(precision=["fp32", "tf32", "keep"])
        def test_flags(accelbench, request):
            request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
            torch.set_float32_matmul_precision("medium")
            accelbench(torch.mm, torch.eye(2), torch.eye(2))
        """,
        prelude=PRELUDE,
    ).passes(5)
    recorded = {
        name: {key: ran.figures(name)[key] for key in ran.figures(name).keys() & {"autocast", "matmul_flags"}}
        for name in ran.rows
    }
    assert recorded.pop("test_autocast[cpu-fwd-keep-eager]") == {"autocast": "bfloat16"}
    assert recorded.pop("test_flags[cpu-fwd-keep-eager]")["matmul_flags"]["float32_matmul_precision"] == "medium"
    assert list(recorded.values()) == [{}] * 3


def test_hugging_face_caches_and_generate(run):
    pytest.importorskip("transformers")
    run(
        """
        import transformers
        pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
        @pytest.fixture
        def model():
            sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
            return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval()
        def decode(model, ids, cache): return model(ids, past_key_values=cache).logits
        @pytest.mark.accel(precision="bf16", compile=["eager", "aot_eager"])
        @pytest.mark.parametrize("static", [False, True])
        def test_decode(accelbench, precision, model, static):
            cache = transformers.StaticCache(config=model.config, max_cache_len=6) if static else transformers.DynamicCache()
            with torch.no_grad():
                decode(model, torch.randint(32, (2, 4)), cache)
            measured = accelbench.using(reference=decode)(decode, model, torch.randint(32, (2, 1)), cache)
            assert cache.get_seq_length() == 4 and measured.output.dtype == torch.bfloat16 and "varying" not in measured.flags
        def test_generate(accelbench, model):
            ids, options = torch.randint(32, (1, 4)), dict(max_new_tokens=2, do_sample=False, cache_implementation="static")
            assert accelbench(model.generate, ids, **options).output.equal(model.generate(ids, **options))
        """,
        prelude=PRELUDE,
    ).passes(5)


def test_every_step_of_an_optimizer_finds_the_same_gradients(run):
    run("""
        @pytest.mark.parametrize("to_none", [True, False])
        def test_a(accelbench, to_none):
            weight, found, weights = torch.nn.Parameter(torch.zeros(1)), set(), set()
            weight.grad = torch.ones(1)
            def step(optimizer):
                found.add(weight.grad is not None and weight.grad.item())
                weights.add(weight.item())
                optimizer.step()
                optimizer.zero_grad(to_none)
            accelbench(step, torch.optim.SGD([weight], 1))
            assert found == {1} and len(weights) > 2 and (weight.item(), weight.grad.item()) == (0, 1)
    """).passes(2)

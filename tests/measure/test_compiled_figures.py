"""What Dynamo did is seen, whoever called torch.compile and whatever ran before."""

PRELUDE = """
import itertools, pytest, torch
from pytest_accelbench import AccelError
def broken(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x * 2
def whole(x): return x * 2
"""


def test_a_measurement_counts_the_compiles_of_the_test(run):
    run(
        """
        def test_fullgraph(accelbench):
            measured = accelbench(torch.compile(whole, backend="eager", fullgraph=True), torch.ones(2))
            assert measured.compile_time > 0 and measured.counts.graphs == 1
        def test_fullgraph_during_the_samples(accelbench):
            compiled, calls = torch.compile(whole, backend="eager", fullgraph=True), itertools.count()
            with pytest.raises(AccelError, match="compiled during the timed samples"):
                accelbench(lambda: compiled(torch.ones(2 + (next(calls) > 7))))
        def test_warmed_up(accelbench, accel_metrics):
            compiled = torch.compile(broken, backend="eager")
            with torch.no_grad():
                compiled(torch.ones(2))
            with accel_metrics.record() as seen:
                counts = accelbench(compiled, torch.ones(2)).counts
            assert (counts.graphs, counts.graph_breaks) == (2, 1)
            seen.assert_compiles(equals=0)
            accel_metrics.assert_graph_breaks(equals=1)
            with pytest.raises(AccelError, match="compiled before it began"):
                seen.assert_graph_breaks(equals=0)
        def test_dynamic_shapes_are_kept(accelbench):
            dynamic = []
            def backend(graph, inputs):
                dynamic.append(any(isinstance(each, torch.SymInt) for each in inputs))
                return graph.forward
            compiled = torch.compile(whole, backend=backend)
            compiled(torch.ones(2)), compiled(torch.ones(3))
            accelbench(compiled, torch.ones(4))
            assert dynamic == [False, True, True]
        @pytest.mark.accel(compile="aot_eager")
        def test_a_generator(accelbench):
            def twice(x):
                yield x * 2
                yield x * 3
            assert accelbench(twice, torch.ones(2)).counts.ops == 2
        def test_compiling_is_forbidden(accelbench):
            compiled = torch.compile(broken, backend="eager")
            with torch.no_grad():
                compiled(torch.ones(2))
            with torch.compiler.set_stance("eager_on_recompile"):
                assert accelbench(compiled, torch.ones(2)).counts.graph_breaks is None
        def test_given_up_earlier(accelbench):
            runs = []
            compiled = torch.compile(whole, backend=lambda graph, _: lambda x: runs.append(len(x)) or graph(x), dynamic=False)
            for size in range(2, 12):
                compiled(torch.ones(size))
            assert accelbench(compiled, torch.ones(12)).counts.graphs == 1 and runs.count(12) > 5
        """,
        prelude=PRELUDE,
    ).passes(7)


def test_a_span_does_not_pass_on_breaks_that_it_cannot_see(run):
    run(
        """
        x = torch.ones(2)
        def test_compiled_earlier(accel_metrics):
            bad, good = torch.compile(broken, backend="eager"), torch.compile(whole, backend="eager")
            bad(x), good(x)
            with accel_metrics.record() as seen:
                good(x)
            seen.assert_graph_breaks(equals=0)
            with accel_metrics.record() as seen:
                bad(x)
            with pytest.raises(AccelError, match=r"ran broken \\(test_it.py:\\d+\\), compiled before"):
                seen.assert_graph_breaks(at_most=5)
            with accel_metrics.record() as seen:
                torch.compiler.reset()
                bad(x), bad(x)
            seen.assert_graph_breaks(equals=1)
        @pytest.fixture
        def warmed():
            class Model(torch.nn.Module):
                def forward(self, x): return broken(x)
            model = torch.compile(Model(), backend="eager")
            model(x)
            return model
        def test_compiled_by_a_fixture(warmed, accel_metrics):
            accel_metrics.assert_graph_breaks(equals=0)
            warmed(x)
            with pytest.raises(AccelError, match="ran forward"):
                accel_metrics.assert_graph_breaks(equals=0)
        def test_given_up_earlier(accel_metrics):
            compiled = torch.compile(whole, backend="eager", dynamic=False)
            for size in range(2, 12):
                compiled(torch.ones(size))
            with accel_metrics.record() as seen:
                compiled(torch.ones(12))
            for check in (seen.assert_compiles, seen.assert_graph_breaks):
                with pytest.raises(AccelError, match="gave up"):
                    check(equals=0)
        """,
        prelude=PRELUDE,
    ).passes(3)


def test_compared_implementations_that_share_code_have_true_figures_or_none(run):
    run(
        """
        def figures(accelbench, *functions):
            measured = accelbench.compare(dict(zip("abc", functions)), torch.ones(2))
            return [(each.counts.graphs, each.counts.graph_breaks) for each in measured.values()]
        def eager(fn): return torch.compile(fn, backend="eager")
        @pytest.mark.accel(compile="aot_eager")
        def test_on_the_axis(accelbench): assert figures(accelbench, broken, broken) == [(2, 1), (2, 1)]
        def test_the_same_function(accelbench): assert figures(accelbench, eager(whole), eager(whole)) == [(1, 0), (None, None)]
        def test_a_function_within(accelbench):
            found = figures(accelbench, eager(broken), eager(lambda x: broken(x) + 0), eager(lambda x: 2 * x + 2))
            assert found == [(2, 1), (None, None), (1, 0)]
        """,
        prelude=PRELUDE,
    ).passes(3)

"""What Dynamo did is seen, whoever called torch.compile and whatever ran before."""

import itertools

import pytest
import torch

from pytest_accelbench import AccelError

pytestmark = pytest.mark.versions

X = torch.ones(2)


def broken(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x * 2


def whole(x):
    return x * 2


def compiled(fn, **options):
    return torch.compile(fn, backend="eager", **options)


def warmed_up(fn):
    """Compile it as the `fwd` mode will call it."""
    fn = compiled(fn)
    with torch.no_grad():
        fn(X)
    return fn


def past_the_recompile_limit(fn):
    for size in range(2, 12):
        fn(torch.ones(size))
    return fn


def test_a_fullgraph_compile_is_counted(accelbench):
    measured = accelbench(compiled(whole, fullgraph=True), X)
    assert measured.compile_time > 0
    assert measured.counts.graphs == 1


def test_a_fullgraph_compile_during_the_samples_fails(accelbench):
    fn, calls = compiled(whole, fullgraph=True), itertools.count()
    with pytest.raises(AccelError, match="compiled during the timed samples"):
        accelbench(lambda: fn(torch.ones(2 + (next(calls) > 7))))


def test_code_that_the_test_has_warmed_up_is_counted(accelbench):
    counts = accelbench(warmed_up(broken), X).counts
    assert (counts.graphs, counts.graph_breaks) == (2, 1)


def test_compiling_it_again_for_the_count_is_hidden_from_the_tests_assertions(accelbench, accel_metrics):
    fn = warmed_up(broken)
    with accel_metrics.record() as seen:
        accelbench(fn, X)
    seen.assert_compiles(equals=0)
    accel_metrics.assert_graph_breaks(equals=1)
    with pytest.raises(AccelError, match="compiled before it began"):
        seen.assert_graph_breaks(equals=0)


def test_shapes_that_became_dynamic_stay_so(accelbench):
    dynamic = []

    def backend(graph, inputs):
        dynamic.append(any(isinstance(each, torch.SymInt) for each in inputs))
        return graph.forward

    fn = torch.compile(whole, backend=backend)
    fn(torch.ones(2)), fn(torch.ones(3))
    accelbench(fn, torch.ones(4))
    assert dynamic == [False, True, True]


@pytest.mark.accel(compile="aot_eager")
def test_a_generator_is_compiled_to_its_end(accelbench):
    def twice(x):
        yield x * 2
        yield x * 3

    assert accelbench(twice, X).counts.ops == 2


def test_breaks_are_unknown_where_compiling_again_is_forbidden(accelbench):
    fn = warmed_up(broken)
    with torch.compiler.set_stance("eager_on_recompile"):
        assert accelbench(fn, X).counts.graph_breaks is None


def test_a_function_that_dynamo_gave_up_on_earlier_is_compiled(accelbench):
    runs = []
    fn = torch.compile(whole, backend=lambda graph, _: lambda x: runs.append(len(x)) or graph(x), dynamic=False)
    assert accelbench(past_the_recompile_limit(fn), torch.ones(12)).counts.graphs == 1
    assert runs.count(12) > 5


def test_a_span_passes_on_earlier_code_without_breaks(accel_metrics):
    bad, good = compiled(broken), compiled(whole)
    bad(X), good(X)
    with accel_metrics.record() as seen:
        good(X)
    seen.assert_graph_breaks(equals=0)


def test_a_span_fails_on_earlier_code_whose_breaks_it_cannot_count(accel_metrics):
    bad = compiled(broken)
    bad(X)
    with accel_metrics.record() as seen:
        bad(X)
    with pytest.raises(AccelError, match=r"ran broken \(.*test_compiled_figures.py:\d+\), compiled before"):
        seen.assert_graph_breaks(at_most=5)


def test_a_span_counts_the_breaks_of_earlier_code_after_a_reset(accel_metrics):
    bad = compiled(broken)
    bad(X)
    with accel_metrics.record() as seen:
        torch.compiler.reset()
        bad(X), bad(X)
    seen.assert_graph_breaks(equals=1)


@pytest.fixture
def model_from_a_fixture():
    class Model(torch.nn.Module):
        def forward(self, x):
            return broken(x)

    model = compiled(Model())
    model(X)
    return model


def test_a_fixtures_breaks_count_only_once_the_test_runs_its_code(model_from_a_fixture, accel_metrics):
    accel_metrics.assert_graph_breaks(equals=0)
    model_from_a_fixture(X)
    with pytest.raises(AccelError, match="ran forward"):
        accel_metrics.assert_graph_breaks(equals=0)


def test_a_span_fails_on_a_function_that_dynamo_gave_up_on_earlier(accel_metrics):
    fn = past_the_recompile_limit(compiled(whole, dynamic=False))
    with accel_metrics.record() as seen:
        fn(torch.ones(12))
    for check in (seen.assert_compiles, seen.assert_graph_breaks):
        with pytest.raises(AccelError, match="gave up"):
            check(equals=0)


def graphs_and_breaks(accelbench, *functions):
    measured = accelbench.compare(dict(zip("abc", functions, strict=False)), X)
    return [(each.counts.graphs, each.counts.graph_breaks) for each in measured.values()]


@pytest.mark.accel(compile="aot_eager")
def test_the_axis_compiles_each_implementation_separately(accelbench):
    assert graphs_and_breaks(accelbench, broken, broken) == [(2, 1), (2, 1)]


def test_an_implementation_that_reuses_anothers_code_has_no_counts(accelbench):
    assert graphs_and_breaks(accelbench, compiled(whole), compiled(whole)) == [(1, 0), (None, None)]


def test_an_implementation_that_reuses_an_inner_functions_code_has_no_counts(accelbench):
    functions = compiled(broken), compiled(lambda x: broken(x) + 0), compiled(lambda x: 2 * x + 2)
    assert graphs_and_breaks(accelbench, *functions) == [(2, 1), (None, None), (1, 0)]

"""A compiled case times compiled code, and never the compiler."""

import itertools

import pytest
import torch

from pytest_accelbench import AccelError

pytestmark = pytest.mark.versions
aot_eager = pytest.mark.accel(compile="aot_eager")


def double(x):
    return x * 2


@aot_eager
@pytest.mark.parametrize("size", range(2, 12))  # More cases than Dynamo's limit on recompiles of one function.
def test_each_case_compiles_afresh(accelbench, size):
    measured = accelbench(double, torch.ones(size))
    assert measured.compile_time > 0
    assert measured.counts.graphs == 1


@aot_eager
def test_a_graph_break_is_counted(accelbench):
    def broken(x):
        x = x + 1
        print(end="")
        return x * 2

    counts = accelbench(broken, torch.ones(2)).counts
    assert (counts.graphs, counts.graph_breaks) == (2, 1)


@aot_eager
def test_a_recompile_during_the_samples_fails_with_its_reason(accelbench):
    calls = itertools.count()
    with pytest.raises(AccelError, match="compiled during the timed samples") as raised:
        accelbench.using(setup=lambda: ((torch.ones(2 + (next(calls) > 7)),), {}))(double)
    raised.match("recompiled double")
    raised.match("size mismatch")


@aot_eager
def test_reaching_the_recompile_limit_fails(accelbench):
    calls = itertools.count()
    with pytest.raises(AccelError, match="gave up and ran eager") as raised:
        accelbench.using(setup=lambda: ((torch.ones(2), str(next(calls))), {}))(lambda x, text: x * len(text + "."))
    raised.match("recompile limit")


@aot_eager
def test_a_function_that_dynamo_skips_fails(accelbench):
    hidden = torch.compiler.disable(double)
    with pytest.raises(AccelError, match="compiled no graph"):
        accelbench(lambda x: hidden(x), torch.ones(2))


def test_a_suppressed_backend_error_fails(accelbench):
    with torch._dynamo.config.patch(suppress_errors=True), pytest.raises(AccelError, match="its backend failed"):
        accelbench(torch.compile(double, backend=lambda graph, inputs: 1 / 0), torch.ones(2))


@pytest.mark.slow
def test_a_cached_kernel_with_donated_buffers_is_never_used_in_a_backward_case(run, sample, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    run(sample("donated_buffers"), fresh=True).passes(2)

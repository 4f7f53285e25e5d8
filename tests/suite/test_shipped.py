"""The shipped suite, run as installed users run it."""

import pkgutil

import pytest

from pytest_accelbench.suite import ops

OPS = [module.name.removeprefix("test_") for module in pkgutil.iter_modules(ops.__path__) if module.name != "common"]
SUITE = "--pyargs", "pytest_accelbench.suite"
# Each op is replaced with one that is 10% off, in its result or only in its gradient.
WRONG = """
import os, pytest, torch
def off(y): return y * 1.1 if os.environ["WRONG"] == "result" else y.detach() + (y - y.detach()) * 1.1
@pytest.fixture(autouse=True)
def wrong(request, monkeypatch):
    name = request.function.__name__.removeprefix("test_")
    right = getattr(request.module, name)
    def variant(*args):
        result = right(*args)
        return tuple(map(off, result)) if isinstance(result, tuple) else off(result)
    monkeypatch.setattr(request.module, name, variant)
"""
SHUFFLE = "import random\ndef pytest_collection_modifyitems(items): random.Random(len(items)).shuffle(items)"


@pytest.mark.parametrize(
    ("wrong", "mode", "phrase"), [("result", "fwd", "output"), ("gradient", "bwd", "the gradient of")]
)
def test_a_wrong_variant_of_every_op_is_caught(run, pytester, monkeypatch, wrong, mode, phrase):
    monkeypatch.setenv("WRONG", wrong)
    pytester.makepyfile(wrong=WRONG)
    pytester.syspathinsert()
    flags = "--accel-precision=fp32,bf16", "--accel-compile=eager", "--benchmark-disable"
    ran = run(None, "--pyargs", ops.__name__, "-p", "wrong", "-m", mode, *flags)
    assert len(OPS) == 12
    for name in OPS:
        for precision in ("fp32", "bf16"):
            ran.fails(f"test_{name}[cpu-{mode}-{precision}-eager]", f"disagrees with the reference:\n  {phrase}")


def test_the_eager_suite_passes_and_chunking_saves_memory(run):
    ran = run(None, *SUITE, "--accel-compile=eager", "-m", "not spmd", "--benchmark-min-rounds=1").passes(43)
    name = "test_fused_linear_cross_entropy[cpu-fwd_bwd-fp32-eager]"
    assert ran.figures(f"{name}::chunked")["peak_memory"] < ran.figures(f"{name}::torch")["peak_memory"] / 3


def test_the_right_ops_raise_no_alarm_at_lower_precision(run):
    flags = "--accel-precision=bf16,amp", "--accel-compile=eager", "--benchmark-disable"
    run(None, "--pyargs", ops.__name__, "-m", "fwd_bwd", *flags).passes(24)


def test_kl_divs_gradient_is_checked_in_float16(run, pytester, monkeypatch):
    monkeypatch.setenv("WRONG", "gradient")
    pytester.makepyfile(wrong=WRONG.replace("1.1", "1.02"))
    pytester.syspathinsert()
    flags = "-m", "bwd", "--accel-precision=amp_fp16", "--accel-compile=eager", "--benchmark-disable"
    run(None, "--pyargs", f"{ops.__name__}.test_kl_div", *flags).passes(1)
    run(None, "--pyargs", f"{ops.__name__}.test_kl_div", *flags, "-p", "wrong").fails("test_kl_div", "the gradient of")


def test_moco_is_skipped_on_mps(run, pytester):
    stand_in = """
        import contextlib, torch
        from pytest_accelbench.backends.cpu import CpuBackend
        class Mps(CpuBackend):
            @contextlib.contextmanager
            def opened(self, index):
                self.device = torch.device("mps")
                yield
        def pytest_accel_backends():
            mps = Mps("mps")
            mps.device_type = "cpu"
            return [mps]
    """
    pytester.makepyfile(stand_in=stand_in)
    pytester.syspathinsert()
    ran = run(None, "--pyargs", "pytest_accelbench.suite.models.test_moco", "-p", "stand_in", "--accel=mps")
    assert (ran.status, list(ran.outcomes().values())) == (0, ["skipped"] * 4)


@pytest.mark.slow
def test_compiled_cases_pass_with_inductor(run):
    run(None, *SUITE, "-k", "(geglu or moco) and inductor and fwd_bwd", "--accel-verify", fresh=True).passes(2)


def test_the_portable_spmd_tests_pass_on_dtensor(run):
    ran = run(None, *SUITE, "-m", "spmd", "-k", "not uploads").passes(11)
    assert len(ran.rows) == 3
    alone = run(None, *SUITE, "-m", "spmd", "-k", "geglu or two_axes", "--accel-device-count=1")
    assert (alone.status, list(alone.outcomes().values())) == (0, ["skipped"] * 3)


@pytest.mark.xla
@pytest.mark.parametrize("devices", [2, 4, 8])
def test_the_spmd_suite_passes_shuffled_on_xla(run, pytester, devices):
    pytester.makepyfile(shuffle=SHUFFLE.replace("len(items)", str(devices)))
    flags = "--accel=tpu", "--accel-missing=emulate", f"--accel-device-count={devices}"
    run(None, *SUITE, "-p", "shuffle", "-m", "spmd", *flags, fresh=True).passes(16)


@pytest.mark.xla
@pytest.mark.slow
def test_models_train_and_decode_on_xla(run):
    models = "(bert and eager or moco and openxla) and fwd_bwd or llama_decode and eager"
    run(None, *SUITE, "--accel=xla", "-k", models, fresh=True).passes(3)

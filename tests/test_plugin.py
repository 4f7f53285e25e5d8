"""Installing the plugin changes nothing, and what it sets is put back."""

import re

import pytest
import torch


def test_a_suite_that_does_not_use_it_is_unchanged(pytester):
    pytester.makepyfile(
        earlier="import pytest\n@pytest.fixture\ndef mesh(): return 'theirs'",
        test_it="""
        import sys, pytest
        def pytest_generate_tests(metafunc):
            if metafunc.function.__name__ == "test_hook":
                metafunc.parametrize("device", ["phone"])
        @pytest.fixture
        def precision(): return 3
        def test_hook(device): assert device == "phone"
        @pytest.mark.parametrize("device", ["tablet"])
        def test_marker(device, precision): assert precision == 3
        def test_plugin_loaded_earlier(mesh): assert mesh == "theirs"
        def test_no_torch(): assert "torch" not in sys.modules
        """,
    )
    outputs = []
    for flags in ([], ["-p", "no:accelbench"]):
        result = pytester.runpytest_subprocess("-p", "earlier", "-v", "--no-header", *flags)
        result.assert_outcomes(passed=4)
        outputs.append(result.outlines[:-1])
    assert outputs[0] == outputs[1]


def test_without_torch_it_says_what_to_install(run, pytester):
    pytester.makeconftest("import sys\nsys.modules['torch'] = None")
    run("def test_a(device): pass", fresh=True, prelude="").refuses("pip install torch")


def test_a_run_says_its_device_precision_policy_and_versions(run):
    assert re.search(r"cpu: .+; auto precision is fp32; torch 2\.", run("def test_a(device): pass").prose)


@pytest.mark.parametrize("before", ["", "torch.backends.cuda.matmul.fp32_precision = 'tf32'"])
def test_settings_are_put_back_even_after_a_failure(run, before):
    if before and torch.__version__ < "2.9":
        pytest.skip("this torch has only the older switch")
    ran = run(
        f"""
        import os, random, torch._functorch.config, torch.compiler.config
        {before}
        def state():
            return (
                torch._functorch.config.donated_buffer, torch.compiler.config.cache_key_tag,
                torch.are_deterministic_algorithms_enabled(), torch.backends.mkldnn.deterministic,
                (torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision)
                if torch.__version__ >= "2.9" else torch.get_float32_matmul_precision(),
                torch.is_grad_enabled(), torch.get_rng_state().tolist(), random.getstate(),
                {{k: v for k, v in os.environ.items() if not k.startswith(("PYTEST", "TORCHINDUCTOR"))}},
            )
        seen = []
        def test_before(): seen.append(state())
        @pytest.mark.accel(mode="bwd", precision="tf32", deterministic=True)
        def test_fails(accelbench):
            def fail(x):
                assert torch.are_deterministic_algorithms_enabled() and torch.get_float32_matmul_precision() == "high"
                raise KeyError("as planned")
            accelbench(fail, torch.randn(2))
        def test_after(): assert state() == seen[0]
        """,
        fresh=True,
    )
    ran.fails("test_fails", "KeyError: 'as planned'")
    assert ran.outcomes()["test_after"] == "passed", ran.output


def test_only_backward_cases_turn_donation_off(run):
    run("""
        import torch._functorch.config as config
        @pytest.fixture
        def around():
            before = config.donated_buffer
            yield before
            assert config.donated_buffer == before
        @pytest.mark.fwd_bwd
        def test_backward(around): assert around is False
        @pytest.mark.fwd
        def test_forward(around): assert around is True
        @pytest.mark.accel(mode="bwd", donated_buffer=True)
        def test_opted_out(around): assert around is True
        def test_unmarked(around): assert around is True
    """).passes(4)


def test_a_case_draws_the_same_numbers_whichever_ran_first(run):
    run("""
        import random
        drawn = []
        @pytest.fixture(scope="module")
        def shared(): return torch.randn(3)
        @pytest.mark.parametrize("n", range(2))
        def test_a(device, shared, n):
            drawn.append((torch.randn(3).tolist(), random.random()))
            assert drawn[-1] == drawn[0] and drawn[0][0] != shared.tolist()
    """).passes(2)


def test_no_tensor_outlives_its_test(run):
    run("""
        import gc, weakref
        alive = []
        @pytest.mark.accel(mode=["fwd", "fwd_bwd"], compile=["eager", "aot_eager"])
        def test_a(accelbench):
            model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
            measured = accelbench(model, x)
            alive.extend(map(weakref.ref, (model.weight, x, measured.output)))
        def test_after():
            gc.collect()
            assert [each() for each in alive] == [None] * 12
    """).passes(5)


@pytest.mark.parametrize("imports", ["", "from pytest_accelbench import AccelBench\n"])
def test_an_older_torch_gets_one_clear_message(run, pytester, imports):
    (pytester.mkdir("torch-2.5.1.dist-info") / "METADATA").write_text("Name: torch\nVersion: 2.5.1+cpu\n")
    ran = run(f"{imports}def test_a(device): pass\ndef test_b(accelbench): pass", "-rN", fresh=True, prelude="")
    assert ran.status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERRUPTED)
    assert ran.output.count("needs torch 2.6 or newer, and this is torch 2.5.1+cpu") == 1, ran.output

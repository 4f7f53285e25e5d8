import pytest

PLAIN = "import os, signal, warnings, pytest\n"
SOURCE = """
    def test_before(record_property):
        record_property("pid", object())
        warnings.warn("take care", UserWarning)
        print("pid", os.getpid())
    def test_crash(): os.kill(os.getpid(), signal.SIGSEGV)
    def test_fails():
        print("said before failing")
        assert 1 + 1 == 3
    def test_skips(): pytest.skip("for a reason")
    @pytest.mark.xfail
    def test_xfails(): assert False
    def test_subtests(request):
        if pytest.version_tuple[0] >= 9:
            with request.getfixturevalue("subtests").test("part"):
                pass
    def test_timed(benchmark): benchmark(int)
"""


def test_a_crash_costs_one_test_and_reports_arrive_as_if_local(run):
    ran = run(SOURCE, "--accel-isolate", "-rs", prelude=PLAIN)
    ran.fails("test_crash", "died from SIGSEGV", "in test_crash").fails("test_fails", "assert (1 + 1) == 3")
    assert list(ran.outcomes().values()) == ["passed", "failure", "failure", "skipped", "skipped", "passed", "passed"]
    for phrase in ("said before failing", "UserWarning: take care", "for a reason", "1 xfailed"):
        assert phrase in ran.output
    assert list(ran.rows) == ["test_timed"]
    assert list(run(None, "--accel-isolate", "--lf").tests) == ["test_crash", "test_fails"]
    stopped = run(None, "--accel-isolate", "-xs")
    assert list(stopped.tests) == ["test_before", "test_crash"]
    assert "pid " in stopped.output


def test_ids_that_vary_between_processes_are_an_error(run):
    source = "@pytest.mark.parametrize('n', [os.getpid()])\ndef test_a(n): pass"
    run(source, "--accel-isolate", prelude=PLAIN).fails("test_a", "Ids must not vary")


def test_a_poisoned_device_gets_a_new_process(run, fakedev):
    ran = run(
        """
        def test_poisons(device):
            torch.fakedev.poisoned = True
            torch.fakedev.synchronize()
        def test_after(accelbench): accelbench(torch.sin, torch.ones(2))
        """,
        *fakedev,
        "--accel-isolate",
        fresh=True,
    )
    assert ran.fails("test_poisons", "illegal memory access").figures("test_after")["device"] == "fakedev"


MIXED = """
    import os, signal, torch_xla, torch_xla.runtime as xr
    from pytest_accelbench import shard
    def note(kind):
        with open("log", "a") as log: print(kind, os.getpid(), xr.is_spmd(), file=log)
    def test_plain(device):
        assert (torch.ones(2).to(device) + 1).sum().item() == 4
        note("plain")
    @pytest.mark.spmd
    @pytest.mark.parametrize("step", ["first", "second", "crash", "last"])
    def test_sharded(accelbench, mesh, step):
        note(step)
        if step == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        accelbench(torch.neg, shard(torch.randn(8), mesh, ("data",)))
    def test_unmarked(): note("plain")
"""


@pytest.mark.xla
def test_spmd_cases_share_a_child_that_runs_first(run, pytester):
    ran = run(MIXED, "--accel=xla", fresh=True)
    ran.fails("test_sharded[xla-fwd-bf16-eager-crash]", "died from SIGSEGV")
    assert (list(ran.outcomes().values()).count("passed"), len(ran.rows)) == (5, 3), ran.output
    kinds, pids, spmd = zip(*map(str.split, (pytester.path / "log").read_text().splitlines()), strict=True)
    assert kinds == ("first", "second", "crash", "last", "plain", "plain")
    assert spmd == ("True",) * 4 + ("False",) * 2
    assert pids[0] == pids[1] == pids[2] != pids[3] != pids[4]


@pytest.mark.xla
@pytest.mark.parametrize("early", [False, True])
def test_spmd_alone_needs_no_child_unless_an_import_took_the_device(run, early):
    source = f"""
        import torch_xla
        from pytest_accelbench import assert_sharded, shard
        {"torch.ones(1).to(torch_xla.device())" if early else ""}
        @pytest.mark.spmd
        def test_a(mesh, pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("accelbench-child") == {early}
            assert_sharded(shard(torch.ones(8), mesh, ("data",)) * 2, mesh, ("data",))
    """
    run(source, "--accel=xla", fresh=True).passes(1)

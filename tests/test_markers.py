"""A project's own `fwd`, `bwd`, `fwd_bwd`, `spmd` and `accel` markers stay its own."""

import pytest

REGISTERED = "[pytest]\nmarkers =\n  fwd(port): forwarding\n  bwd: mine\n  spmd: mine\n  accel: mine\n"
# Whether the plugin made a case of a test shows in the seed, which is the same in every case.
PRELUDE = """
import os, random, pytest
def is_a_case(): return random.random() == random.Random(0).random()
"""


def test_a_projects_own_markers_change_nothing(run, pytester):
    pytester.makeini(REGISTERED)
    source = """
        import sys
        @pytest.mark.fwd(port=80)
        @pytest.mark.bwd
        @pytest.mark.spmd(ranks=2)
        @pytest.mark.accel(device="gpu")
        def test_a(request):
            assert "torch" not in sys.modules and "RANK" not in os.environ
            assert request.node.get_closest_marker("fwd").kwargs == {"port": 80}
    """
    ran = run(source, "-m", "bwd and fwd and spmd", "--strict-markers", prelude=PRELUDE, fresh=True).passes(1)
    assert "accelbench:" not in ran.output


@pytest.mark.parametrize("marker", ["fwd(port=80)", "spmd('all')", "accel('gpu')", "accel(speed=2)"])
def test_arguments_that_ours_do_not_take_need_no_registering(run, marker):
    run(f"@pytest.mark.{marker}\ndef test_a(): assert not is_a_case()", prelude=PRELUDE).passes(1)


def test_a_mistake_in_our_marker_is_still_refused_where_we_are_in_use(run):
    source = "from pytest_accelbench import shard\n@pytest.mark.spmd(data=0)\ndef test_a(): pass"
    run(source).refuses("spmd takes axis names")


def test_registered_markers_that_mean_ours_keep_working(run, pytester):
    pytester.makeini(REGISTERED)
    pytester.makepyfile(
        test_same_file=PRELUDE + "@pytest.mark.bwd\ndef test_beside(): assert is_a_case()\ndef test_user(device): pass",
        test_importing=PRELUDE + "import pytest_accelbench\n@pytest.mark.fwd\ndef test_import(): assert is_a_case()",
        test_keywords=PRELUDE + "@pytest.mark.accel(deterministic=True)\ndef test_keyword(): assert is_a_case()",
        test_theirs=PRELUDE + "@pytest.mark.spmd\ndef test_theirs(): assert not is_a_case()"
        '\n@pytest.mark.bwd\n@pytest.mark.accel(device="cuda", count=2)\ndef test_theirs_too(): assert not is_a_case()',
    )
    source = """
        @pytest.mark.bwd
        @pytest.mark.fwd(port=80)
        def test_both(accelbench, request):
            assert accelbench.case.mode == "bwd" and request.node.get_closest_marker("fwd").kwargs == {"port": 80}
            accelbench(torch.sin, torch.ones(2))
    """
    ran = run(source).passes(7)
    assert "taking the spmd marker for this project's own. The ini key accel_markers" in ran.prose
    run(None, "test_same_file.py::test_beside").passes(1)
    run("@pytest.mark.accel(modes='bwd')\ndef test_a(accelbench): pass", "test_it.py").refuses("does not take modes=")


def test_a_fixture_requested_at_run_time_makes_the_marker_ours(run, pytester):
    pytester.makeini(REGISTERED)
    ran = run("""
        @pytest.mark.bwd
        def test_mode(request): assert request.getfixturevalue("accelbench")(torch.sin, torch.ones(2)).grads
        @pytest.mark.spmd
        def test_sharded(request): request.getfixturevalue("mesh")
    """)
    assert ran.fails("test_sharded", "accel_markers").outcomes()["test_mode"] == "passed"


def test_the_ini_key_settles_the_rest(run, pytester):
    pytester.makeini(REGISTERED + "accel_markers = bwd")
    source = """
        @pytest.mark.bwd
        def test_ours(): assert is_a_case()
        @pytest.mark.spmd
        @pytest.mark.fwd_bwd
        def test_theirs(accelbench):
            assert "RANK" not in os.environ and accelbench.case.mode == "fwd"
            accelbench(int)
    """
    run(source, prelude=PRELUDE).passes(2)
    run(None, "-o", "accel_markers=none").fails("test_ours", "assert False")
    run(None, "-o", "accel_markers=sideways").refuses("accel_markers: 'sideways' is not valid")

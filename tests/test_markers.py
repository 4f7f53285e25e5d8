"""A project's own `fwd`, `bwd`, `fwd_bwd`, `spmd` and `accel` markers stay its own."""

import re

import pytest

pytestmark = pytest.mark.versions

REGISTERED = "[pytest]\nmarkers =\n  fwd(port): forwarding\n  bwd: mine\n  spmd: mine\n  accel: mine\n"
# Whether the plugin made a case of a test shows in the seed, which is the same in every case.
PRELUDE = """
import random, pytest
def is_a_case(): return random.random() == random.Random(0).random()
"""


def test_a_projects_own_markers_change_nothing(run, sample, pytester):
    pytester.makeini(REGISTERED)
    ran = run(sample("own_markers"), "-m", "bwd and fwd and spmd", "--strict-markers", fresh=True).passes(1)
    assert "accelbench:" not in ran.output


@pytest.mark.parametrize("marker", ["fwd(port=80)", "spmd('all')", "accel('gpu')", "accel(speed=2)"])
def test_arguments_that_ours_do_not_take_need_no_registering(run, marker):
    run(f"@pytest.mark.{marker}\ndef test_a(): assert not is_a_case()", prelude=PRELUDE).passes(1)


def test_a_mistake_in_our_marker_is_still_refused_where_we_are_in_use(run):
    source = "from pytest_accelbench import shard\n@pytest.mark.spmd(data=0)\ndef test_a(): pass"
    run(source).refuses("spmd takes axis names")


@pytest.mark.parametrize(
    ("marker", "around", "is_ours"),
    [
        ("bwd", "def test_user(device): pass", True),
        ("bwd", "class TestUser:\n def test_user(self, device): pass", True),
        ("fwd", "import pytest_accelbench", True),
        ("accel(deterministic=True)", "", True),
        ("spmd", "", False),
        ("bwd", "", False),
        ("bwd", "@pytest.mark.parametrize('device', ['phone'])\ndef test_other(device): pass", False),
        ("accel(device='cuda', count=2)", "", False),
    ],
)
def test_a_registered_marker_is_ours_if_its_file_uses_the_plugin_or_only_ours_takes_its_arguments(
    run, pytester, marker, around, is_ours
):
    pytester.makeini(REGISTERED)
    source = f"{around}\n@pytest.mark.{marker}\ndef test_a(): assert is_a_case() == {is_ours}"
    run(source, "test_it.py::test_a", prelude=PRELUDE).passes(1)


def test_a_run_says_which_marker_it_left_to_the_project(run, pytester):
    pytester.makeini(REGISTERED)
    output = run("@pytest.mark.spmd\ndef test_a(): pass").passes(1).prose
    assert re.search(r"accelbench: [^.]*spmd.*The ini key accel_markers", output)


def test_a_test_may_have_our_marker_and_the_projects(run, sample, pytester):
    pytester.makeini(REGISTERED)
    run(sample("ours_beside_theirs")).passes(1)


def test_a_misspelt_keyword_is_refused_though_the_name_is_registered(run, pytester):
    pytester.makeini(REGISTERED)
    run("@pytest.mark.accel(modes='bwd')\ndef test_a(accelbench): pass").refuses("does not take modes=")


def test_a_fixture_requested_at_run_time_makes_the_marker_ours(run, pytester, sample):
    pytester.makeini(REGISTERED)
    ran = run(sample("late_fixtures"))
    assert ran.fails("test_sharded", "accel_markers").outcomes()["test_mode"] == "passed"


def test_the_ini_key_says_which_names_are_ours(run, sample, pytester):
    pytester.makeini(REGISTERED + "accel_markers = bwd")
    run(sample("declared_markers")).passes(2)


def test_the_ini_key_can_leave_every_name_to_the_project(run, sample):
    run(sample("declared_markers"), "-o", "accel_markers=none").fails("test_ours", "not seeded as a case")


def test_a_bad_name_in_the_ini_key_is_refused(run):
    run(None, "-o", "accel_markers=sideways").refuses("accel_markers: 'sideways' is not valid")

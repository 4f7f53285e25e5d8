"""The new test on the old code: which of the working tree's files the base is given."""

import runpy

import pytest
from two_trees import two_trees

from pytest_accelbench.gate.checkout.new_tests import base_with_tests


def texts(changes, test):
    with base_with_tests(changes, [test]) as tree:
        return {name: (tree.path / name).read_text() for name in tree.files}


@pytest.mark.parametrize(
    ("code", "test"),
    [
        ("benchmarks/model.py", "benchmarks/test_a.py"),
        ("benchmarks/model.json", "benchmarks/test_a.py"),
        ("perflib/__init__.py", "perflib/tests/test_a.py"),
        ("lib.py", "test_a.py"),
    ],
)
def test_code_under_test_stays_the_bases(tmp_path, code, test):
    changes = two_trees(tmp_path, {code: "COST = 1", test: "old"}, {code: "COST = 2", test: "new"})
    assert texts(changes, test) == {code: "COST = 1", test: "new"}


def test_the_base_gets_conftests_and_new_helpers_but_no_new_library_code(tmp_path):
    given = ["conftest.py", "tests/perf/test_a.py", "tests/perf/__init__.py", "tests/data/rows.bin", "helper.py"]
    others = ["lib/added.py", "other/conftest.py", "tests/lib.py"]
    old = {"lib/__init__.py": "old", "conftest.py": "old", "other/conftest.py": "old"}
    changes = two_trees(tmp_path, old, dict.fromkeys(given + others, "new"))
    assert texts(changes, "tests/perf/test_a.py") == {**old, **dict.fromkeys(given, "new")}


def test_code_that_has_moved_with_its_test_stays_the_bases(tmp_path):
    moved = {"benchmarks/model.py": None, "bench/model.py": "COST = 2", "bench/test_a.py": ""}
    changes = two_trees(tmp_path, {"benchmarks/model.py": "COST = 1"}, moved)
    assert texts(changes, "bench/test_a.py")["bench/model.py"] == "COST = 1"


def test_a_helper_gains_its_new_definitions_and_keeps_its_old_ones(tmp_path):
    old = "from math import floor\nCOST = 1\ndef work(): return COST"
    new = """
        from math import ceil, floor
        import only_in_the_new_code
        COST = 2
        def work(): return 10 * COST
        def twice(): return ceil(2 * work())
    """
    changes = two_trees(tmp_path, {"tests/helper.py": old}, {"tests/helper.py": new, "tests/test_a.py": ""})
    with base_with_tests(changes, ["tests/test_a.py"]) as tree:
        assert runpy.run_path(str(tree.path / "tests/helper.py"))["twice"]() == 2
    assert (changes.base.path / "tests/helper.py").read_text() == old


@pytest.mark.parametrize(
    ("name", "text", "model", "expected"),
    [
        ("sizes.py", "SIZE = {}", "", 2),
        ("sizes.json", "{}", "", 2),
        ("sizes.py", "SIZE = {}", "import sizes", 1),
        ("sizes.py", "SIZE = {}\ndef work(): pass", "", 1),
        ("sizes.sh", "sleep {}", "", 1),
    ],
)
def test_a_changed_file_is_given_only_if_it_is_data_that_tests_alone_name(tmp_path, name, text, model, expected):
    files = {f"bench/{name}": text.format(1), "bench/model.py": model, "bench/test_a.py": f"# It uses {name}"}
    changes = two_trees(tmp_path, files, {f"bench/{name}": text.format(2)})
    assert texts(changes, "bench/test_a.py")[f"bench/{name}"] == text.format(expected)

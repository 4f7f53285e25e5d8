"""The new test on the old code: a tree for the cases that the base's own tests do not match."""

import dataclasses
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import PurePath

from ..._util.scratch import scratch_directory
from .changes import Changes
from .trees import Tree, is_environment

_TEST_FOLDERS = ("test", "bench", "perf", "suite")


@contextmanager
def base_with_tests(changes: Changes, test_files: Collection[str]) -> Iterator[Tree]:
    base, head = changes.base, changes.head
    theirs = [name for name in changes.files if name in head.files and _is_part_of_tests(name, test_files, base)]
    with scratch_directory() as scratch:
        tree = scratch / "tree" / base.path.name

        def left_out(folder: str, names: list[str]) -> list[str]:
            return [name for name in names if name in (".git", "__pycache__") or is_environment(folder, name)]

        shutil.copytree(base.path, tree, symlinks=True, ignore=left_out)
        for name in theirs:
            if (head.path / name).is_file():
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                (tree / name).unlink(missing_ok=True)
                shutil.copy2(head.path / name, tree / name)
        yield dataclasses.replace(base, path=tree, files=base.files.union(theirs), is_ours=True)


def _is_part_of_tests(name: str, test_files: Collection[str], base: Tree) -> bool:
    """Tell whether a changed file is one of these test files, or supports them and is not itself under test."""
    path = PurePath(name)
    is_lone_module = (
        path.suffix == ".py" and path.stem != "__init__" and str(path.parent / "__init__.py") not in base.files
    )
    if is_lone_module and not any(path.stem in (each.stem, each.parent.name) for each in map(PurePath, base.files)):
        return True  # A new helper. It can hide nothing of the base's.
    for test in map(PurePath, test_files):
        if path == test or (path.parent in test.parents and path.name in ("conftest.py", "pytest.ini")):
            return True
        if path.parent in test.parents and path.name == "__init__.py" and name not in base.files:
            return True
        folders = [each for each in test.parents if each.name.lower().startswith(_TEST_FOLDERS)]
        if folders and folders[0] in path.parents:
            return True
    return False

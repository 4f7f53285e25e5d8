"""The new test on the old code: a tree for the cases that the base's own tests do not match.

Code under test can lie anywhere, also beside its benchmark. So only the tests, their data and pytest's own files are
replaced. Beyond those, the base is only given the files and definitions that it lacks.
"""

import ast
import dataclasses
import re
import shutil
import tokenize
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from .changes import Changes, feeds_a_build, is_test, text_of
from .space import place_for_tree
from .trees import Tree, is_environment

_TEST_FOLDERS = ("test", "bench", "perf", "suite")


@contextmanager
def base_with_tests(changes: Changes, test_files: Collection[str]) -> Iterator[Tree]:
    """Yield a copy of the base that has the head's version of these test files, and what they may need."""
    base, head = changes.base, changes.head
    tests = [PurePath(name) for name in test_files]
    base_modules, added = base.top_level_names(), set()
    data = _data_of(tests, changes)
    with place_for_tree(head.path) as tree:
        shutil.copytree(base.path, tree, symlinks=True, ignore=_left_out)
        for name in filter(head.files.__contains__, changes.files):
            path = PurePath(name)
            is_lone_module = path.suffix == ".py" and changes.package_of(name) == path and path.stem != "__init__"
            if _is_for_pytest(path, tests) or name in data:
                _copy(head.path / name, tree / name)
            elif not (_is_in_test_folder(path, tests) or (is_lone_module and name not in base.files)):
                continue
            elif old := _in_base(name, changes):
                _copy(base.path / old, tree / name)
                _add_new_definitions(head.path / name, tree / name)
            elif _would_hide_a_module(path, changes, base_modules):
                continue
            else:
                _copy(head.path / name, tree / name)
            added.add(name)
        yield dataclasses.replace(base, path=tree, files=base.files | added, is_ours=True)


def _left_out(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if name in (".git", "__pycache__") or is_environment(folder, name)]


def _is_for_pytest(path: PurePath, tests: Collection[PurePath]) -> bool:
    is_above_a_test = any(path.parent in test.parents for test in tests)
    return path in tests or (is_above_a_test and path.name in ("conftest.py", "pytest.ini"))


def _is_in_test_folder(path: PurePath, tests: Collection[PurePath]) -> bool:
    """Tell whether a file shares a folder named like `tests` with a test, or makes a test's folder a package."""
    folders = {folder for test in tests for folder in test.parents}
    if path.name == "__init__.py" and path.parent in folders:
        return True
    return any(folder in folders and folder.name.lower().startswith(_TEST_FOLDERS) for folder in path.parents)


def _data_of(tests: Collection[PurePath], changes: Changes) -> set[str]:
    """Return the changed files beside the tests that hold no code, and that tests name but no other module does.

    Such a file, like a list of sizes, reaches the code under test only through the test.
    """
    head = changes.head
    beside = (name for name in changes.files if name in head.files and _is_in_test_folder(PurePath(name), tests))
    words = {name: PurePath(name).name.removesuffix(".py") for name in beside if not _has_code(head.path / name)}
    by_tests, by_others = set[str](), set[str]()
    for module in (each for each in head.files if words and each.endswith(".py")):
        text = text_of(head.path / module)
        named = (name for name, word in words.items() if word in text and re.search(rf"\b{re.escape(word)}\b", text))
        (by_tests if is_test(module) or PurePath(module) in tests else by_others).update(set(named) - {module})
    return by_tests - by_others


def _has_code(file: Path) -> bool:
    if file.suffix != ".py":
        return feeds_a_build(file.name)
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):
        return True
    code = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda
    return any(isinstance(node, code) for node in nodes)


def _in_base(name: str, changes: Changes) -> str | None:
    """Return the base's file at this path, or else the file of this name that has been moved."""
    if name in changes.base.files:
        return name
    path = PurePath(name)
    ending = PurePath(*path.parts[-2:]) if path.name == "__init__.py" else PurePath(path.name)
    gone = (PurePath(each) for each in changes.files if each not in changes.head.files)
    moved = [str(each) for each in gone if each.parts[-len(ending.parts) :] == ending.parts]
    return moved[0] if len(moved) == 1 else None


def _would_hide_a_module(path: PurePath, changes: Changes, base_modules: Collection[str]) -> bool:
    if path.suffix != ".py":
        return False
    module = path.parent if path.stem == "__init__" else path.with_suffix("")
    is_top_level = changes.package_of(str(path)) in (path, module)
    in_its_place = {f"{module}.py", f"{module}/__init__.py"}
    return (is_top_level and module.name in base_modules) or not in_its_place.isdisjoint(changes.base.files)


def _copy(source: Path, target: Path) -> None:
    if source.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # It may be a link into one of the user's folders.
        shutil.copy2(source, target)


def _add_new_definitions(new: Path, old: Path) -> None:
    """Append to a module the top-level functions, classes, variables and imports that only its new version has."""
    if old.suffix != ".py":
        return
    with suppress(SyntaxError, ValueError, FileNotFoundError):  # The test will then say what it lacks.
        known = {name for node in ast.parse(old.read_bytes()).body for name in _names_bound(node)}
        statements = (each for node in ast.parse(new.read_bytes()).body for each in _one_import_each(node))
        wanted = [node for node in statements if (names := _names_bound(node)) and names.isdisjoint(known)]
        with tokenize.open(old) as source:
            encoding = source.encoding.removesuffix("-sig")
        with old.open("a", encoding=encoding) as file:
            # A statement that needs the new code must not keep the rest of the module from loading.
            ignore = ast.ExceptHandler(ast.Name("Exception", ast.Load()), None, [ast.Pass()])
            file.writelines(f"\n{ast.unparse(ast.Try([node], [ignore], [], []))}\n" for node in wanted)


def _one_import_each(node: ast.stmt) -> list[ast.stmt]:
    if isinstance(node, ast.ImportFrom):
        aliases = [alias for alias in node.names if alias.name != "*" and node.module != "__future__"]
        return [ast.ImportFrom(node.module, [alias], node.level) for alias in aliases]
    return [ast.Import([alias]) for alias in node.names] if isinstance(node, ast.Import) else [node]


def _names_bound(node: ast.AST) -> set[str]:
    """Return the module's names that a top-level statement binds, also under an `if` or a `try`."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    inner = (each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.comprehension))
    return {name for each in inner for name in _names_bound(each)}

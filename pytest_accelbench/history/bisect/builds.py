"""Each commit as a tree that is ready to run. It is built once, and lasts as long as the search."""

import dataclasses
from collections import deque
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import cached_property, partial

from ...errors import CannotCompare
from ...gate.checkout import trees
from ...gate.checkout.building import set_up
from ...gate.checkout.changes import Changes, module_path
from ...gate.checkout.ignored import IgnoredFiles
from ...gate.checkout.new_tests import base_with_tests
from ...gate.checkout.trees import Tree
from ..formats import short
from .invocation import Invocation

#: Stands where a commit would, as the source of tests.
WORKING_TREE = "the working tree"


class Builds:
    def __init__(self, invocation: Invocation, stack: ExitStack, say: Callable[[str], None], *, verbose: bool) -> None:
        self._invocation = invocation
        self._selection = invocation.selection
        self._stack = stack
        self._say = say
        self._verbose = verbose
        self._built: dict[str, Tree | CannotCompare] = {}
        self._mixed: dict[tuple[str, str], Tree] = {}
        #: The working tree's git-ignored files that any commit was given.
        self.copied: set[str] = set()

    @cached_property
    def working_tree(self) -> Tree:
        """It has the selected tests even where git ignores them."""
        top = self._selection.project
        tree = trees.in_place(top, WORKING_TREE)
        tests = (str(file.relative_to(top)) for file in self._invocation.benchmarks.values() if top in file.parents)
        return dataclasses.replace(tree, files=tree.files.union(tests))

    def of(self, commit: str) -> Tree:
        """Raise `CannotCompare` if the commit cannot be built."""
        if commit not in self._built:
            with ExitStack() as stack:
                try:
                    self._built[commit] = self._build(commit, stack)
                    self._stack.enter_context(stack.pop_all())
                except CannotCompare as error:
                    self._built[commit] = error
        if isinstance(built := self._built[commit], CannotCompare):
            raise built
        return built

    def with_tests(self, commit: str, source: str, files: Collection[str]) -> Tree:
        """Return the commit's code with another's test files, or the working tree's."""
        if commit == source:
            return self.of(commit)
        if (commit, source) not in self._mixed:
            changes = Changes(self.of(commit), self.working_tree if source == WORKING_TREE else self.of(source))
            self._mixed[commit, source] = self._stack.enter_context(base_with_tests(changes, files))
        return self._mixed[commit, source]

    def _build(self, commit: str, stack: ExitStack) -> Tree:
        top, options = self._selection.project, self._selection.launch.options
        tree = dataclasses.replace(stack.enter_context(trees.checked_out(top, commit)), python=options.gate_python)
        if options.gate_setup:
            self._set_up(options.gate_setup, tree)
        ignored_files, imported = IgnoredFiles(Changes(tree, self.working_tree)), self._invocation.imported
        ignored_files.copy_metadata()
        try:
            ignored_files.copy(imported | self._version_files, imported, partial(self._mentions, commit))
        except CannotCompare as error:
            raise CannotCompare(f"{short(commit)}: {error}") from None
        self.copied.update(ignored_files.copied)
        return tree

    def _mentions(self, commit: str, file: str) -> bool:
        """Tell whether a commit names a module anywhere. A commit from before the module existed does not need it."""
        try:
            trees.git(
                self._selection.project, "grep", "--quiet", "-F", "-e", module_path(file).name, commit, "--", "*.py"
            )
        except trees.GitFailed:
            return False
        return True

    @cached_property
    def _version_files(self) -> set[str]:
        """A package that a test imports only as it runs still needs the one that its build wrote."""
        top = self._selection.project
        return {str(file.relative_to(top)) for folder in trees.folders_in(top) for file in folder.glob("*version.py")}

    def _set_up(self, command: str, tree: Tree) -> None:
        last: deque[str] = deque(maxlen=2)

        def show(line: str) -> None:
            last.extend(filter(None, [line.strip()]))
            if self._verbose:
                self._say(line)

        self._say(f"building {tree.label}")
        try:
            set_up(command, tree, self._selection.project, self._selection.rootdir, show)
        except CannotCompare:
            raise CannotCompare(f"--accel-gate-setup fails at {tree.label}: {' '.join(last) or command}") from None

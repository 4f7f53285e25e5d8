"""A base and a working tree as plain folders, for tests of the gate's checkout that need no git and no processes."""

import textwrap

from pytest_accelbench.gate.checkout.changes import Changes
from pytest_accelbench.gate.checkout.trees import Tree


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def two_trees(folder, files, changed, ignored=(), **base_fields):
    """The working tree has `changed` on top of `files`, where `None` deletes a file. New files are untracked."""
    now = {name: text for name, text in {**files, **changed}.items() if text is not None}
    write(folder / "base", files)
    write(folder / "head", {**now, **dict.fromkeys(ignored, "built")})
    base = Tree(folder / "base", "base", frozenset(files), **{"is_ours": True, **base_fields})
    return Changes(base, Tree(folder / "head", "head", frozenset(now), untracked=frozenset(now.keys() - files.keys())))

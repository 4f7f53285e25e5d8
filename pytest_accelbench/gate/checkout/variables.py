"""The sides' environment variables: each points into its own tree, and both take the same space."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..worker.redirect import Roots
from .caches import is_safe_to_share
from .trees import is_environment

#: These name the run's locks and the repository, of which there is only one.
_KEPT = ("ACCELBENCH_", "GIT_")
_PADDING = "ACCELBENCH_PADDING_"
#: A path starts a value or follows a separator, `-I` or `-L`. In `http://app`, `/app` is no path.
_START = r"(?:(?<![\w.~+@})-])(?<!:/)|(?<=-[IL]))(?=/(?!/))"


def in_own_tree(environment: Mapping[str, str], roots: Roots, *, make_folders: bool) -> dict[str, str]:
    """Replace each path into the working tree, as in `PWD` and `PATH`, with the same path in the side's own tree.

    With `make_folders`, create those of the folders that git ignores, so that the side can write where it is told to.
    """
    # The working tree's path may contain separators, also in the form that the shell has for it.
    tops = "|".join(re.escape(each) for each in (roots.project, environment.get("PWD")) if each)
    paths = re.compile(rf"""{_START}(?:{tops})?[^\s:;,'"]*""")

    def moved(match: re.Match[str]) -> str:
        path, there = match[0], roots.twin(match[0])
        if there == path or _is_shared(Path(os.path.realpath(path)), Path(roots.project), environment):
            return path
        here, folder = (path, there) if os.path.isdir(path) else (os.path.dirname(path), os.path.dirname(there))
        if make_folders and os.path.isdir(here):
            with suppress(OSError):  # In this tree it is a file.
                os.makedirs(folder, exist_ok=True)
        return there + "/" * path.endswith("/")

    return {name: value if name.startswith(_KEPT) else paths.sub(moved, value) for name, value in environment.items()}


def _is_shared(path: Path, project: Path, environment: Mapping[str, str]) -> bool:
    """An installed environment or a cache of downloads may lie in the working tree, without being part of it."""
    inside = (each for each in (path, *path.parents) if project in each.parents)
    return is_safe_to_share(str(path), environment) or any(is_environment(str(it.parent), it.name) for it in inside)


def of_one_size(environments: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, str]]:
    """Pad environments to the same number of variables and bytes. Copying one or starting a program depends on both."""
    count = max(map(len, environments.values())) + 1
    padded = {}
    for side, given in environments.items():
        own = {name: value for name, value in given.items() if not name.startswith(_PADDING)}
        padded[side] = own | {f"{_PADDING}{number}": "" for number in range(count - len(own))}
    sizes = {side: len(os.fsencode("".join(map("".join, each.items())))) for side, each in padded.items()}
    return {side: each | {f"{_PADDING}0": "_" * (max(sizes.values()) - sizes[side])} for side, each in padded.items()}

"""Every private name of Inductor that the plugin uses, and what differs between its versions.

tests/test_private_names.py watches the names.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._util import patching


def options_of_mode(mode: str) -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return dict(list_mode_options(mode))


def option_names() -> list[str]:
    from torch._inductor import list_options

    return [*list_options(), "guard_filter_fn", "use_aoti"]  # torch.compile takes these two out for itself.


def cache_hits() -> int:
    """Count the graphs that were loaded from a cache, on disk or remote, and so not compiled."""
    counters = sys.modules["torch._dynamo"].utils.counters if "torch._dynamo" in sys.modules else {}
    names = ("inductor", "fxgraph_cache_hit"), ("aot_autograd", "autograd_cache_hit")
    return sum(counters.get(group, {}).get(name, 0) for group, name in names)


@contextmanager
def memory_caches_cleared() -> Iterator[None]:
    """Have Inductor forget the kernels that it has loaded, on the way in and on the way out."""

    def clear() -> None:
        if utils := sys.modules.get("torch._inductor.utils"):
            (getattr(utils, "clear_caches", None) or utils.clear_inductor_caches)()

    clear()
    try:
        yield
    finally:
        clear()


def precompiled_headers() -> list[Path]:
    """Return the files of each finished header. They lie outside TORCHINDUCTOR_CACHE_DIR, and torch 2.6 has none."""
    from torch._inductor import codecache

    folder = getattr(codecache, "_HEADER_DIR", None)
    built = Path(folder).glob("*/*.h.?ch") if folder else ()
    return [file for each in built for file in (each, each.with_suffix(""))]


@contextmanager
def headers_kept_in(folder: Path) -> Iterator[None]:
    from torch._inductor import codecache

    if not hasattr(codecache, "_HEADER_DIR"):
        yield
        return
    with (
        patching.attribute(codecache, "_HEADER_DIR", str(folder)),
        patching.attribute(codecache, "_HEADER_LOCK_DIR", str(folder / "locks")),
    ):
        yield

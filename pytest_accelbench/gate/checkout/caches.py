"""Give a side its own places for what it builds at run time, so that it is never served the other's."""

import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

# Downloads, and kernels that are filed under a hash of their own source.
_SHARED_IN_CACHE = ("huggingface", "torch")
_SHARED_IN_TMP = "torchinductor_*"


def own_compile_cache(environment: Mapping[str, str]) -> dict[str, str]:
    """Inductor files a graph under a key that leaves out the project's own lowerings, passes and kernels."""
    return {"TORCH_COMPILE_CACHE_KEY_TAG": f"{environment.get('TORCH_COMPILE_CACHE_KEY_TAG', '')}{uuid.uuid4().hex}"}


def own_folders(environment: Mapping[str, str], scratch: Path, project_names: Collection[str]) -> dict[str, str]:
    """Return variables for a home without its cache or the project's own dot folders, and an empty temporary folder."""
    home, temporary, cache = scratch / "home", scratch / "tmp", scratch / "home" / ".cache"
    real_home = Path(environment.get("HOME") or Path.home())
    real_cache = Path(environment.get("XDG_CACHE_HOME") or real_home / ".cache")
    for folder in (cache, temporary):
        folder.mkdir(parents=True)
    private = {".cache", *(f".{name.lower()}" for name in project_names)} - {".config", ".local"}
    links = {cache / name: real_cache / name for name in _SHARED_IN_CACHE}
    with suppress(OSError):
        links |= {
            temporary / each.name: each for each in Path(environment.get("TMPDIR") or "/tmp").glob(_SHARED_IN_TMP)
        }
        links |= {home / each.name: each for each in real_home.iterdir() if each.name.lower() not in private}
    for link, target in links.items():
        if target.exists():
            link.symlink_to(target)
    return {
        "HOME": str(home),
        "XDG_CACHE_HOME": str(cache),
        "TMPDIR": str(temporary),
        "TORCH_EXTENSIONS_DIR": str(cache / "torch_extensions"),
    }

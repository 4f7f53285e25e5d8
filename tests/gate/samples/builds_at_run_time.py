import os
import tempfile
from pathlib import Path

import lib
import pytest
import scripted

FOLDERS = {
    "temporary": tempfile.gettempdir(),
    "home": os.path.expanduser("~/.cache"),
    "dot_folder": os.path.expanduser("~/.lib"),
    "extensions": os.environ["TORCH_EXTENSIONS_DIR"],
    "in_place": Path(__file__).parent / ".built",
}


@pytest.mark.benchmark(timer=scripted.clock)
@pytest.mark.parametrize("where", FOLDERS)
def test_built(benchmark, where):
    cached = Path(FOLDERS[where], "kernel")
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        cached.write_text(str(lib.COSTS["a"]))
    cost = float(cached.read_text())
    benchmark(lambda: scripted.spend(cost))


def test_tag(benchmark):
    with open(os.environ["TAGS"], "a") as tags:
        print(os.environ["TORCH_COMPILE_CACHE_KEY_TAG"], file=tags)
    pytest.skip()

"""The private names at which Triton and Inductor get kernels ready, and which Dynamo's counters do not show.

tests/test_private_names.py and tests/backends/test_cuda.py watch the names.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

from .._util import patching

Preparation = Literal["jit", "autotuning", "recording"]

#: The module, class and method that runs for each, and in no steady call.
METHODS: dict[Preparation, tuple[str, str, str]] = {
    "jit": ("triton.runtime.jit", "JITFunction", "_call_hook"),
    "autotuning": ("triton.runtime.autotuner", "Autotuner", "_bench"),
    "recording": ("torch._inductor.cudagraph_trees", "CUDAGraphTreeManager", "record_function"),
}


@contextmanager
def preparations_seen() -> Iterator[set[Preparation]]:
    """Yield a set that is filled with what happens in the block. This imports neither library."""
    seen: set[Preparation] = set()

    def watched(kind: Preparation, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            seen.add(kind)
            return method(*args, **kwargs)

        return call

    had_triton = "triton" in sys.modules
    with ExitStack() as stack:
        for kind, (module, class_name, name) in METHODS.items():
            owner = getattr(sys.modules.get(module), class_name, None)
            if method := getattr(owner, name, None):
                stack.enter_context(patching.attribute(owner, name, watched(kind, method)))
        yield seen
    # It came too late to be watched. Dynamo imports it too, as does any optimizer, and that alone compiles nothing.
    if not had_triton and _has_compiled_a_kernel():
        seen.add("jit")


def _has_compiled_a_kernel() -> bool:
    kernel = getattr(sys.modules.get("triton.compiler"), "CompiledKernel", None)
    return kernel is not None and any(type(each) is kernel for each in gc.get_objects())

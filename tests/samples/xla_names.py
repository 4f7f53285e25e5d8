"""A script, since torch_xla must not be imported into the process of the other tests."""

import inspect
import re

import torch_xla.distributed.xla_backend as backend

from pytest_accelbench.backends.xla import runtime

names = re.findall(r'\b_XLAC(?:\.|, ")(\w+)', inspect.getsource(runtime))
assert len(names) > 5
assert all(hasattr(runtime._XLAC, name) for name in names), names
assert "self._mesh" in inspect.getsource(backend.ProcessGroupXla)

"""An asynchronous device named `fakedev`, really registered through privateuse1. Load it with `-p fakedev`.

Its memory is host memory and its operators are the CPU's. Only `occupy` takes device time: it returns at once,
and `synchronize` returns when the device would have finished.
"""

import os
import time

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "fakedev"
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten = torch.ops.aten


class Module:
    clock = staticmethod(time.perf_counter)
    busy_until = 0.0
    poisoned = False
    flag = "off"
    emptied = 0

    def is_available(self):
        return True

    is_initialized = is_available

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def _is_in_bad_fork(self):
        return False

    def manual_seed_all(self, seed):
        self.seed = seed

    def get_device_name(self, index=None):
        return "Fake Device 9000"

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def empty_cache(self):
        self.emptied += 1

    def execute(self, operator, *args, **kwargs):
        return operator(*args, **kwargs)

    def spin(self):
        while self.clock() < self.busy_until:
            pass

    def synchronize(self, device=None):
        if self.poisoned:
            raise RuntimeError("fakedev error: an illegal memory access was encountered")
        self.spin()


if os.environ.get("FAKEDEV_CANNOT_WAIT"):
    del Module.synchronize
module = Module()
_setup_privateuseone_for_python_backend(NAME, module)


def occupy(seconds):
    module.busy_until = max(module.clock(), module.busy_until) + seconds


def _storage(storage, device):
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device(device), storage.nbytes())
    alias.owner = storage
    return alias


def _on_device(host):
    tensor = torch._C._acc.create_empty_tensor(host.shape, host.dtype)
    layout = host.storage_offset(), host.shape, host.stride()
    storage = _storage(host.untyped_storage(), f"{NAME}:0")
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *layout)


def _on_host(value):
    if isinstance(value, torch.device) and value.type == NAME:
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.device.type == NAME):
        return value
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(_storage(value.untyped_storage(), "cpu"), *layout)


def _run(operator, *args, **kwargs):
    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    given = dict(zip(map(id, tree_leaves((host_args, host_kwargs))), tree_leaves((args, kwargs)), strict=True))

    def back(value):
        if not isinstance(value, torch.Tensor):
            return value
        return given[id(value)] if id(value) in given else _on_device(value)

    return tree_map(back, module.execute(operator, *host_args, **host_kwargs))


_everything = torch.library.Library("_", "IMPL")
_everything.fallback(_run, "PrivateUse1")
_autocast = torch.library.Library("_", "IMPL")
_autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_aten = torch.library.Library("aten", "IMPL")
_aten.impl("copy_", lambda *args, **kwargs: _run(aten.copy_.default, *args, **kwargs), "PrivateUse1")
for _view in (aten.view, aten.as_strided, aten._reshape_alias):
    _aten.impl(_view.default, lambda *args, view=_view: view.default.redispatch(CPU_KERNEL, *args), "PrivateUse1")

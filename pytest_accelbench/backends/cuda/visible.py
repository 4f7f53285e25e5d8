"""From a process's index of a GPU to the host's, without opening one."""

import os

import torch

from ..._compat.torch import gpu_uuids


def host_index(index: int) -> str:
    """Return the GPU's number on the host. A MIG instance, or a UUID that the driver does not list, keeps its name."""
    filters = [os.environ.get("CUDA_VISIBLE_DEVICES")]
    if torch.version.hip:  # HIP chooses among the GPUs that ROCr has left visible.
        filters = [os.environ.get("HIP_VISIBLE_DEVICES") or filters[0], os.environ.get("ROCR_VISIBLE_DEVICES")]
    name = str(index)
    for listed in filter(None, filters):
        entries = listed.split(",")
        if name.isdecimal() and int(name) < len(entries):
            name = entries[int(name)].strip()
    if name.startswith("GPU-"):  # Any start of a UUID will do, if no other has it.
        start = name.removeprefix("GPU-").lower()
        found = [at for at, uuid in enumerate(gpu_uuids()) if uuid.removeprefix("GPU-").lower().startswith(start)]
        if len(found) == 1:
            return str(found[0])
    return name

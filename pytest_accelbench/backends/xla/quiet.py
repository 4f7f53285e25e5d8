"""A thread on which XLA keeps no graph log, for timed work.

The log is how collectives are known on a cache hit, but it slows a small step by half. torch_xla reads
XLA_SAVE_TENSORS_FILE once for each thread, so a thread that first runs without it stays quiet.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext

import torch

from ..._util import patching
from ..work import Timer
from . import runtime


class QuietThread(ThreadPoolExecutor):
    def __init__(self, device: torch.device) -> None:
        super().__init__(max_workers=1, thread_name_prefix="accelbench-xla")
        runtime.flush()
        with patching.environment({"XLA_SAVE_TENSORS_FILE": None}):
            self.submit(lambda: torch.full((), 0.25, device=device).neg().cpu()).result()

    def running(self, timer: Timer, device: torch.device) -> Timer:
        """Return `timer`, run on this thread under the caller's autocast and inference modes."""

        def on_thread(calls: int, autocast: AbstractContextManager[object], inference: bool) -> float:
            runtime.use(device)
            # Autograd's own threads keep the log, so backward stays here.
            with autocast, torch.inference_mode(inference), torch.autograd.set_multithreading_enabled(False):
                return timer(calls)

        def submit(calls: int) -> float:
            enabled = torch.is_autocast_enabled("xla")
            autocast = torch.autocast("xla", torch.get_autocast_dtype("xla")) if enabled else nullcontext()
            return self.submit(on_thread, calls, autocast, torch.is_inference_mode_enabled()).result()

        return submit

"""Probe: does the call leave part of a result unwritten?

`Trials.call` fills an eager call's new memory with NaN, so the other probes cover eager cases. Compiled code allocates
for itself, so a compiled case gets one eager call here.
"""

import torch

from ...errors import AccelError
from ..effects import Effects
from ..trials import Trials

__tracebackhide__ = True


def probe(trials: Trials) -> None:
    if not trials.compiled or trials.step.mode.backend.lazy:
        return
    trials.step.inputs.renew()
    try:
        effects = trials.call(eager=True)
    except Exception as error:  # The call may not fit in memory uncompiled.
        trials.note(f"not checked for unwritten memory, since it fails uncompiled: {error!s:.200}")
        return
    for name, tensor in _results(effects).items():
        if _has_fill_value(tensor) and not any(map(_has_fill_value, _results(trials.expectation.effects).values())):
            raise AccelError(f"Part of {name} is never written: it holds what torch.empty was made to return.")


def _results(effects: Effects) -> dict[str, torch.Tensor]:
    return effects.output.arrays | {f"the gradient of {name}": grad for name, grad in effects.grads.items()}


def _has_fill_value(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return tensor.itemsize > 1 and bool((tensor == torch.iinfo(tensor.dtype).max).any())

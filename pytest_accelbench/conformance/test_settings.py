"""What a case sets takes effect on the device, and is put back."""

import os
import re
import warnings

import pytest
import torch

from .._compat.torch import unusual_matmul_flags
from ..call.precision import Precision, resolve
from ..call.seeding import seed
from ..errors import AccelError
from ..execution.bench import AccelBench
from .outcomes import fail, first_line, lacking
from .subject import Subject

# A product's relative error is about 1e-7 in float32, and 3e-4 in TF32.
_FLOAT32_ERROR = 1e-5
_COARSEST_ERROR = 0.02


def _draw(subject: Subject) -> list[float]:
    return torch.rand(8, device=subject.device).cpu().tolist()


def test_seeding_takes_effect(subject: Subject) -> None:
    draws = []
    for earlier in (1, 2):
        seed(earlier, subject.backend)
        with subject.case():
            draws.append((_draw(subject), _draw(subject)))
    if draws[0] != draws[1]:
        fail("two cases drew different numbers")
    seed(1, subject.backend)
    if draws[0][0] in (draws[0][1], _draw(subject)):
        fail("a later draw, or one under another seed, gave the same numbers")
    subject.report("two cases drew the same numbers")


def test_the_generator_is_put_back(subject: Subject) -> None:
    seed(1, subject.backend)
    expected = _draw(subject)
    seed(1, subject.backend)
    with subject.case():
        _draw(subject)
    if _draw(subject) != expected:
        try:
            if subject.device.type != "xla":
                torch.get_device_module(subject.device).get_rng_state()
        except (AttributeError, RuntimeError) as error:
            lacking(f"it does not give its generator's state ({first_line(error)})")
        fail("a case changed the numbers that are drawn after it")
    subject.report("the next draw is the same")


def _flags(subject: Subject) -> dict[str, object]:
    return {
        **unusual_matmul_flags(),
        "autocast": Precision("keep", subject.backend).ambient_settings().get("autocast"),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn.deterministic": torch.backends.cudnn.deterministic,
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
        "mkldnn.deterministic": torch.backends.mkldnn.deterministic,
        "CUBLAS_WORKSPACE_CONFIG": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
    }


def _check_put_back(subject: Subject, before: dict[str, object]) -> None:
    after = _flags(subject)
    if changed := sorted(name for name in {*before, *after} if before.get(name) != after.get(name)):
        fail(f"the case did not put back {', '.join(changed)}")


def _factors() -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(128, 128, generator=generator) for _ in range(2)]


def _error(product: torch.Tensor) -> float:
    left, right = _factors()
    exact = left.double() @ right.double()
    return float((product.cpu().double() - exact).norm() / exact.norm())


def _plain_error(subject: Subject, dtype: torch.dtype = torch.float32) -> float:
    left, right = (each.to(dtype).to(subject.device) for each in _factors())
    return _error(left @ right)


def _measured_error(accelbench: AccelBench, dtype: torch.dtype) -> float:
    product = accelbench(torch.matmul, *_factors()).output
    if product.dtype != dtype:
        fail(f"the product is {product.dtype}; it should be {dtype}")
    return _error(product)


def _require(subject: Subject, name: str) -> Precision:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message="(?is).*disabling")  # All that autocast does about a dtype.
            precision = Precision(resolve(name, "fwd", subject.backend), subject.backend)
            precision.autocast()
        _plain_error(subject, precision.dtype)
    except (AccelError, NotImplementedError, TypeError, UserWarning) as error:
        lacking(first_line(error))
    except RuntimeError as error:
        if not re.search("implement|support", str(error), re.IGNORECASE):
            raise
        lacking(first_line(error))
    return precision


@pytest.mark.parametrize("name", ["fp32", "tf32", "bf16", "fp16", "amp"])
def test_precision_takes_effect_and_is_put_back(subject: Subject, name: str) -> None:
    dtype = _require(subject, name).dtype
    # Start from the opposite setting, so that a case which sets nothing, or puts nothing back, shows.
    with subject.backend.float32_matmuls(tf32=name == "fp32"):
        flags, was_exact = _flags(subject), _plain_error(subject) < _FLOAT32_ERROR
        with subject.case(precision=name) as accelbench:
            error = _measured_error(accelbench, dtype)
        _check_put_back(subject, flags)
        if (_plain_error(subject) < _FLOAT32_ERROR) != was_exact:
            fail("float32 products have another precision after the case than before it")
    figure = f"{str(dtype).removeprefix('torch.')}, with a relative error of {error:.1e}"
    if name == "tf32" and error < _FLOAT32_ERROR:
        lacking("its products stay exact to float32")
    if not error < (limit := _FLOAT32_ERROR if name == "fp32" else _COARSEST_ERROR):
        fail(f"{figure}; it should be under {limit:.0e}")
    subject.report(figure)


@pytest.mark.accel(deterministic=True)
def test_determinism_takes_effect(subject: Subject) -> None:
    """Many additions to a few places come out differently each time, where they are atomic and in any order."""
    if not torch.are_deterministic_algorithms_enabled():
        fail("torch's deterministic algorithms are off")
    values, places = torch.randn(2**14).to(subject.device), torch.randint(4, (2**14,)).to(subject.device)
    left, right = (each.to(subject.device) for each in _factors())
    results = set()
    for _ in range(5):
        try:
            sums = torch.zeros(4, device=subject.device).index_add(0, places, values)
        except RuntimeError as error:
            if not isinstance(error, NotImplementedError) and "deterministic implementation" not in str(error):
                raise
            lacking(first_line(error))
        results.add((*sums.cpu().tolist(), *(left @ right).cpu().flatten().tolist()))
    if len(results) > 1:
        fail(f"5 runs of index_add and matmul gave {len(results)} results")
    subject.report("5 runs of index_add and matmul gave the same bits")


@pytest.mark.accel(deterministic=False)
def test_determinism_is_put_back(subject: Subject) -> None:
    before = _flags(subject)
    with subject.case(deterministic=True):
        changed = [name for name, value in _flags(subject).items() if value != before.get(name)]
    _check_put_back(subject, before)
    subject.report(", ".join(changed))

"""`auto` precision on GPUs of each generation, with a stand-in for nvidia-smi."""

import pytest
import torch

from pytest_accelbench.backends.cuda import nvidia_smi
from pytest_accelbench.backends.registry import Registry
from pytest_accelbench.call.precision import resolve


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo 7.5; echo 7.0", "fp16"),
        ("echo 8.0", "bf16"),
        ("echo 6.1; echo 12.0", "bf16"),
        ("echo '[N/A]'", "bf16"),
        ("exit 9", "bf16"),
    ],
)
def test_forward_is_in_float16_before_ampere(monkeypatch, tmp_path, script, expected):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert resolve("auto", "fwd", Registry(list, None).find("cuda")) == expected


def test_nvidia_smi_is_asked_only_for_a_precision_and_only_once(monkeypatch):
    asked = []
    monkeypatch.setattr(nvidia_smi, "lacks_bfloat16", lambda: asked.append(True))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    backend = Registry(list, None).find("cuda")
    assert asked == []
    assert [resolve("auto", "fwd", backend) for _ in range(2)] == ["bf16"] * 2
    assert asked == [True]

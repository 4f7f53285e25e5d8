import pytest
import torch


@pytest.fixture(autouse=True)
def _several_devices(device: torch.device) -> None:
    if device.type != "xla" and torch.distributed.get_world_size() < 2:
        pytest.skip(f"sharding needs several {device.type} devices; --accel=cpu runs it on two processes")

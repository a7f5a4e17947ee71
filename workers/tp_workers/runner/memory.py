"""How much of its device a rank may use."""

from __future__ import annotations

import psutil
import torch

from tp_plugins.errors import ConfigError


def held(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def room(device: torch.device, share: float) -> int:
    """Bytes that the rank may still take: the rest of its share, and no more than is free."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return min(int(total * share) - held(device), free - total // 100)
    host = psutil.virtual_memory()
    return min(int(host.total * share) - held(device), host.available)


def require(device: torch.device, share: float, needed: int) -> None:
    if needed > (left := room(device, share)):
        raise ConfigError(
            f"the model does not fit: this rank's weights take {needed / 1e9:.2f} GB and {device} has "
            f"{max(left, 0) / 1e9:.2f} GB for it; use more ranks, quantization or a higher gpu_memory_utilization"
        )

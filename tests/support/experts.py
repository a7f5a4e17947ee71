"""Random inputs and adapters for `FusedMoe`."""

import torch

from tests.support.kernels import SLOTS, randn
from tp_plugins.adapter_table import RANK_ALIGNMENT, AdapterTable, ModuleWeights
from tp_plugins.moe import MXFP4_GROUP
from tp_plugins.quantize import FP8


def expert_adapters(device, experts, hidden, inner, dtype=None, slots=SLOTS):
    """Slot 3 leaves the gate alone, and slot 4 has a lower rank there."""
    table = AdapterTable(len(slots), 4, max(rank for rank, _ in slots.values()), device)
    for adapter_slot, (rank, dora) in slots.items():
        weights = {}
        for module, (width, depth) in enumerate([(inner, hidden), (inner, hidden), (hidden, inner)]):
            padded = RANK_ALIGNMENT * (1 if (adapter_slot, module) == (4, 0) else -(-rank // RANK_ALIGNMENT))
            weights[module] = ModuleWeights(
                a=randn(experts, padded, depth, device=device, dtype=dtype, scale=depth**-0.5),
                b=randn(experts, width, padded, device=device, dtype=dtype, scale=padded**-0.5),
                scale=0.2 * adapter_slot + 0.1 * module,
                gain=1 + randn(experts, width, device=device, dtype=torch.float32, scale=0.3) if dora else None,
            )
        table.assign(adapter_slot, {module: one for module, one in weights.items() if (adapter_slot, module) != (3, 0)})
    return table


def expert_weights(device, experts, hidden, inner, scheme="dense", dtype=None, group=128):
    """`scheme` is dense, fp8, fp8_groups or mxfp4."""
    weights = {}
    for name, rows, depth in (("gate_up", 2 * inner, hidden), ("down", hidden, inner)):
        if scheme == "dense":
            weights[name] = randn(experts, rows, depth, device=device, dtype=dtype, scale=depth**-0.5)
        elif scheme == "mxfp4":
            weights[name] = torch.randint(256, (experts, rows, depth // 2), dtype=torch.uint8).to(device)
            weights[f"{name}_scales"] = torch.randint(120, 123, (experts, rows, depth // MXFP4_GROUP)).byte().to(device)
        else:
            groups = -(-depth // group) if scheme == "fp8_groups" else 1
            weights[name] = randn(experts, rows, depth, device=device, dtype=FP8, scale=50)
            weights[f"{name}_scales"] = (0.5 + torch.rand(experts, rows, groups)).to(device) * depth**-0.5 / 50
    return weights

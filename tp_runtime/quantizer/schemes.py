"""What `quantize` makes of each linear layer, and what it tells config.json."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tp_plugins.qserve_gemm.packing import pack
from tp_plugins.quantize import FP8_MAX, GROUP, SMALLEST_MAXIMUM, to_fp8
from tp_runtime.checkpoints.formats import w4a8
from tp_workers.weights.matrices.compensation import round_with_inputs

# Each module's tensors by their last name, and the stacked weight that they stand for.
Rounded = tuple[list[dict[str, Tensor]], Tensor]


class StaticFp8:
    """One scale for each weight and one for its input, in the compressed-tensors format."""

    def settings(self, unquantized: Sequence[str] = ()) -> dict[str, Any]:
        """`unquantized` are the model's parts beside the language model."""
        rounding = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": rounding, "input_activations": rounding}},
            "ignore": ["lm_head", *(f"re:.*{part}" for part in unquantized)],
        }

    def round(self, weight: Tensor, widths: list[int], inputs: Sequence[Tensor]) -> Rounded:
        input_scale, modules = _fp8_scale(inputs), []
        for part in weight.split(widths):
            scale = _fp8_scale([part])
            modules.append({"weight": to_fp8(part / scale), "weight_scale": scale, "input_scale": input_scale})
        return modules, torch.cat([module["weight"].float() * module["weight_scale"] for module in modules])


def _fp8_scale(tensors: Sequence[Tensor]) -> Tensor:
    largest = torch.stack([tensor.abs().max() for tensor in tensors]).amax(0, keepdim=True)
    return largest.float().clamp(min=SMALLEST_MAXIMUM) / FP8_MAX


@dataclass(frozen=True)
class CompensatedW4A8:
    grouped: bool

    def settings(self, unquantized: Sequence[str] = ()) -> dict[str, Any]:
        return {"quant_method": w4a8.METHOD, "version": w4a8.VERSION, "group_size": GROUP if self.grouped else -1}

    def round(self, weight: Tensor, widths: list[int], inputs: Sequence[Tensor]) -> Rounded:
        depth = weight.shape[1]
        moments = weight.new_zeros(depth, depth)
        for x in map(Tensor.float, inputs):
            moments.addmm_(x.T, x)
        rows = round_with_inputs(weight, moments, self.grouped)
        packed = pack(torch.nn.functional.pad(rows.codes, (0, -depth % GROUP)))
        parts = {"qweight": packed.split(widths), "s1_scales": rows.scales.split(widths)}
        if rows.zeros is not None:
            parts["s1_szeros"] = rows.zeros.split(widths)
            real = rows.codes * rows.scales[:, None] - rows.zeros[:, None]
        else:
            assert rows.steps is not None and rows.floors is not None
            parts["s2_scales"] = rows.steps.T.to(torch.int8).split(widths, 1)
            parts["s2_zeros"] = rows.floors.T.to(torch.int8).split(widths, 1)
            steps, floors = (table.repeat_interleave(GROUP, 1)[:, :depth] for table in (rows.steps, rows.floors))
            real = (rows.codes * steps + floors) * rows.scales[:, None]
        return [dict(zip(parts, module, strict=True)) for module in zip(*parts.values(), strict=True)], real


SCHEMES: dict[str, StaticFp8 | CompensatedW4A8] = {
    "fp8": StaticFp8(),
    "w4a8": CompensatedW4A8(grouped=False),
    "w4a8-g128": CompensatedW4A8(grouped=True),
}

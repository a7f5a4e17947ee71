"""Experts as transformers 4 had them, a module each, so that PEFT writes and runs the older kind of adapter."""

import torch
from torch import nn


def _linear(weight, bias):
    linear = nn.Linear(*weight.shape[::-1], bias=bias is not None)
    linear.weight = nn.Parameter(weight.clone(memory_format=torch.contiguous_format))
    linear.bias = None if bias is None else nn.Parameter(bias.clone())
    return linear


class _Experts(nn.ModuleList):
    def __init__(self, fused):
        super().__init__()
        self._gate, self._interleaved = fused._apply_gate, not fused.is_concatenated
        gate_up, down = (
            weight.mT if fused.is_transposed else weight for weight in (fused.gate_up_proj, fused.down_proj)
        )
        width = down.shape[2]
        gate, up = (slice(0, None, 2), slice(1, None, 2)) if self._interleaved else (slice(width), slice(width, None))
        for expert in range(len(down)):
            first, second = (
                (fused.gate_up_proj_bias[expert], fused.down_proj_bias[expert]) if fused.has_bias else (None, None)
            )
            parts = {
                name: _linear(gate_up[expert, rows], first if first is None else first[rows])
                for name, rows in (("gate_proj", gate), ("up_proj", up))
            }
            self.append(nn.ModuleDict(parts | {"down_proj": _linear(down[expert], second)}))

    def forward(self, x, chosen, weights):
        total = torch.zeros_like(x)
        for number, expert in enumerate(self):
            rows, places = torch.where(chosen == number)
            halves = expert.gate_proj(x[rows]), expert.up_proj(x[rows])
            y = expert.down_proj(self._gate(torch.stack(halves, 2 if self._interleaved else 1).flatten(1)))
            total[rows] += (y * weights[rows, places, None]).to(x.dtype)
        return total


def unfuse(model):
    for module in list(model.modules()):
        if hasattr(module, "experts"):
            module.experts = _Experts(module.experts)
    model.config.model_type = "unfused"  # or PEFT converts the adapter to the fused form
    return model

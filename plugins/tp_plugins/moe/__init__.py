"""A mixture of experts: routing, the chosen experts' gated MLPs with their adapters, and the weighted sum."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.activation import ActAndMul
from tp_plugins.adapter_table import ModuleWeights
from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec
from tp_plugins.moe import tiling

Projection = Literal["gate_up", "down"]
MXFP4_GROUP = 32  # inputs that share a scale
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Buffers(NamedTuple):
    """The workspace. An assignment is one of a token's experts."""

    chosen: Tensor  # [tokens, top_k] experts
    lists: Tensor  # [E, tokens] each expert's assignments
    counts: Tensor  # [E]
    shrunk: Tensor  # [assignments, 2 max_rank]
    hidden: Tensor  # [assignments, I]
    y: Tensor  # [assignments, H]


class FusedMoe(Plugin, frozen=True):
    """`x` [tokens, H] and `router_logits` [tokens, E] -> the weighted sum of each token's `top_k` experts.

    The weights are a softmax over all logits, or with `renormalize` over the chosen ones, times `expert_scales` [E] if
    given. Of equal logits the first wins. With `shared` [tokens, H], sigmoid(`shared_gate` [tokens, 1]) * shared is
    added.

    `gate_up` is [E, 2 I, H], the gate's rows first, and `down` is [E, H, I], where I is the rank's part of the inner
    width. Each, of shape [E, N, K], may have a `..._bias` [E, N], and `..._scales` if it is quantised:

    - FP8: float32 [E, N, 1], or one for each `scale_group` inputs. Activations are not quantised.
    - MXFP4: the weight is uint8 [E, N, K / 2], the even input in the low half, and its scales uint8 [E, N, K / 32].

    Gate, up and down are modules `module` to `module + 2` of the adapter table, with the experts' tensors stacked.
    """

    module: int
    top_k: int
    renormalize: bool = True
    activation: Literal["silu", "gelu_tanh", "clamped_swiglu"] = "silu"
    alpha: float = 1.702  # this and `limit` are the clamped activation's
    limit: float = 7.0
    scale_group: Literal[32, 64, 128] = 128

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return (inputs["x"],)

    def workspace(self, batch: ForwardBatch, inputs: Specs) -> int:
        return _offsets(self._buffers(batch, inputs))[-1]

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        x, used = inputs["x"], len(batch.sequences.tokens)
        chosen, weights = self.route({**inputs, "router_logits": inputs["router_logits"][:used]})
        adapter_slots = batch.adapter_slots[:used]
        total = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            hidden = self._activate(batch, self._linear(batch, inputs, "gate_up", expert, x[rows], adapter_slots[rows]))
            y = self._linear(batch, inputs, "down", expert, hidden, adapter_slots[rows])
            total[rows] += y * weights[rows, places, None]
        if "shared" in inputs:
            total += inputs["shared_gate"].to(total.dtype).sigmoid() * inputs["shared"]
        return (total.to(x.dtype),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.moe.direct import direct_gemm
        from tp_plugins.moe.grouped import grouped_gemm
        from tp_plugins.moe.routing import combine, group

        x, specs = inputs["x"], self._buffers(batch, {role: TensorSpec.of(one) for role, one in inputs.items()})
        buffers = Buffers(*(spec.inside(workspace, start) for spec, start in zip(specs, _offsets(specs), strict=False)))
        if len(x) <= tiling.MAX_DIRECT_TOKENS and batch.rank_limit <= tiling.MAX_DIRECT_RANK:
            direct_gemm(batch, self, inputs, "gate_up", x, buffers.chosen, buffers.hidden)
            direct_gemm(batch, self, inputs, "down", buffers.hidden, buffers.chosen, buffers.y)
        else:
            group(batch, inputs["router_logits"], buffers.chosen, buffers.lists, buffers.counts)
            grouped_gemm(batch, self, inputs, "gate_up", x, buffers, buffers.hidden)
            grouped_gemm(batch, self, inputs, "down", buffers.hidden, buffers, buffers.y)
        combine(batch, self, inputs, buffers.chosen, buffers.y, outputs[0])

    def first_module(self, projection: Projection) -> int:
        return self.module if projection == "gate_up" else self.module + 2

    def route(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        """Each token's experts [tokens, top_k], the likeliest first, and their weights."""
        logits = inputs["router_logits"].float()
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : self.top_k]
        weights = logits.gather(1, chosen).softmax(1) if self.renormalize else logits.softmax(1).gather(1, chosen)
        return chosen, weights * inputs["expert_scales"][chosen] if "expert_scales" in inputs else weights

    def dense(self, inputs: Tensors, projection: Projection, experts: int | slice) -> Tensor:
        """Some experts' weights as the GEMM really uses them, as floats. DoRA takes its norms from these."""
        weight = inputs[projection][experts]
        if f"{projection}_scales" not in inputs:
            return weight
        scales = inputs[f"{projection}_scales"][experts]
        if scales.dtype == torch.uint8:
            values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=weight.device)
            codes = torch.stack((weight & 15, weight >> 4), -1).flatten(-2)
            return values[codes.int()] * (scales.float() - 127).exp2().repeat_interleave(MXFP4_GROUP, -1)
        if scales.shape[-1] > 1:
            scales = scales.repeat_interleave(self.scale_group, -1)[..., : weight.shape[-1]]
        return weight.float() * scales

    def _buffers(self, batch: ForwardBatch, inputs: Specs) -> list[TensorSpec]:
        """In the order of `Buffers`."""
        (tokens, hidden_size), (experts, rows, _) = inputs["x"].shape, inputs["gate_up"].shape
        indices = [TensorSpec(shape, torch.int32) for shape in ((tokens, self.top_k), (experts, tokens), (experts,))]
        widths = 2 * batch.max_rank, rows // 2, hidden_size
        return indices + [TensorSpec((tokens * self.top_k, width), inputs["x"].dtype) for width in widths]

    def _linear(
        self, batch: ForwardBatch, inputs: Tensors, projection: Projection, expert: int, x: Tensor, slots: Tensor
    ) -> Tensor:
        y = x @ self.dense(inputs, projection, expert).to(x.dtype).T
        modules = (self.module, self.module + 1) if projection == "gate_up" else (self.module + 2,)
        for adapter_slot in slots.unique().tolist():
            rows = slots == adapter_slot
            for module, part in zip(modules, y.chunk(len(modules), 1), strict=True):
                part[rows] = _adapted(batch.adapters.get(adapter_slot, module), expert, x[rows], part[rows])
        return y + inputs[f"{projection}_bias"][expert] if f"{projection}_bias" in inputs else y

    def _activate(self, batch: ForwardBatch, y: Tensor) -> Tensor:
        if self.activation != "clamped_swiglu":
            return ActAndMul(self.activation).reference(batch, {"y": y})[0]
        gate, up = y.chunk(2, 1)
        gate = gate.clamp(max=self.limit)
        return gate * functional.sigmoid(self.alpha * gate) * (up.clamp(-self.limit, self.limit) + 1)


def _offsets(specs: Sequence[TensorSpec]) -> list[int]:
    return [0, *itertools.accumulate(-(-spec.nbytes // 128) * 128 for spec in specs)]


def _adapted(weights: ModuleWeights, expert: int, x: Tensor, y: Tensor) -> Tensor:
    if weights.a is not None and weights.b is not None:
        y = y + (x @ weights.a[expert].T * weights.scale) @ weights.b[expert].T
    return y if weights.gain is None else (y * weights.gain[expert]).to(y.dtype)

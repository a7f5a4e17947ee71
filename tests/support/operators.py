"""Each form of `Rope` that a model family needs, and inputs for it."""

import functools
from typing import NamedTuple

import torch

from tests.support.kernels import randn
from tp_plugins.batch import BLOCK_SIZE
from tp_plugins.rope import Rope


class RopeForm(NamedTuple):
    rope: Rope
    rotary_dim: int
    norm: str | None = None  # over each "head", or the whole "row"


ROPES = {
    "gemma3": RopeForm(Rope(2, 1, 256, 3, 1e-6, norm_offset=1.0), 256, "head"),
    "gemma4": RopeForm(Rope(2, 1, 512, 3, 1e-6, v_norm=True, k_is_v=True), 512, "head"),
    "shared-kv": RopeForm(Rope(4, 0, 24, 3, 1e-6), 24, "head"),
    "phi3": RopeForm(Rope(2, 2, 96), 72),
    "qwen3_5": RopeForm(Rope(4, 2, 256, 3, 1e-6, norm_offset=1.0, gated=True), 64, "head"),
    "olmo3": RopeForm(Rope(4, 2, 24, 3, 1e-6), 24, "row"),
    "ministral3": RopeForm(Rope(2, 1, 24, position_scale=(0.3, 16)), 24),
    "smollm3": RopeForm(Rope(2, 1, 24), 0),
}


def rope_inputs(form, tokens, blocks, device):
    rope, rand = form.rope, functools.partial(randn, device=device)
    inputs = {"y": rand(tokens, sum(rope.widths))}
    if rope.kv_heads:
        inputs |= {role: rand(blocks, rope.kv_heads, BLOCK_SIZE, rope.head_dim) for role in ("keys", "values")}
    if form.rotary_dim:
        turns = rand(1024, form.rotary_dim // 2, dtype=torch.float32, scale=3)
        inputs["angles"] = torch.cat([turns.cos(), turns.sin()], 1)
    for role, width in zip(("q_norm", "k_norm"), rope.widths, strict=False) if form.norm else ():
        inputs[role] = rand(rope.head_dim if form.norm == "head" else width, scale=0.5)
    if form.norm == "row":
        inputs["mean_squares"] = 0.5 + rand(tokens, 2, dtype=torch.float32).square()
    return inputs

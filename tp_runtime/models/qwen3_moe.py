"""Qwen3's mixture of experts. Some layers may keep a dense MLP."""

from tp_plugins.errors import ModelError
from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models import qwen3
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import GatedMLP, Module
from tp_runtime.models.layers.experts import Experts, SparseMLP


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    hf = config.hf
    if hf.decoder_sparse_step < 1:
        raise ModelError(f"decoder_sparse_step is {hf.decoder_sparse_step}, and must be at least 1")

    def mlp(layer: int) -> Module:
        if layer in hf.mlp_only_layers or not config.num_experts or (layer + 1) % hf.decoder_sparse_step:
            return GatedMLP(config)
        return SparseMLP(Experts(config, hf.moe_intermediate_size, hf.num_experts_per_tok, hf.norm_topk_prob))

    qwen3.describe(builder, config, mlp)

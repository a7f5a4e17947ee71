"""Qwen3.5's mixture of experts, with a shared expert behind a sigmoid gate."""

from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models import qwen3_5
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import GatedMLP
from tp_runtime.models.layers.experts import Experts, SparseMLP, router


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    routed = SparseMLP(Experts(config, config.hf.moe_intermediate_size, config.hf.num_experts_per_tok))
    shared_expert = GatedMLP(config, intermediate_size=config.hf.shared_expert_intermediate_size, reduce_results=False)

    def mlp(builder: GraphBuilder, name: str, x: str) -> str:
        shared = shared_expert(builder, f"{name}.shared_expert", x)
        shared_gate = router(builder, config, f"{name}.shared_expert_gate", x, width=1)
        return routed(builder, name, x, shared=shared, shared_gate=shared_gate)

    qwen3_5.describe(builder, config, mlp)

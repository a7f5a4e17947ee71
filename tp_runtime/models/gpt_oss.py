"""gpt-oss: attention sinks, biases everywhere, and experts with a clamped activation."""

from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import DecoderLayer, causal_lm
from tp_runtime.models.layers.experts import Experts, router


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    hf, bias = config.hf, config.attention_bias
    experts = Experts(config, hf.intermediate_size, hf.num_experts_per_tok, clamped=(hf.swiglu_alpha, hf.swiglu_limit))

    def mlp(builder: GraphBuilder, name: str, x: str) -> str:
        logits = router(builder, config, f"{name}.router", x, bias=True)
        return experts(builder, f"{name}.experts", x=x, router_logits=logits)

    layers = [
        DecoderLayer(
            Attention(config, layer, qkv_bias=bias, o_bias=bias, sliding_window=config.window(layer), sinks=True), mlp
        )
        for layer in range(config.num_hidden_layers)
    ]
    causal_lm(builder, config, layers)

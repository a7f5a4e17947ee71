"""What a sequence takes of the pool, on the shapes of real models."""

from pathlib import Path

import pytest
import torch
import transformers

from tests.support.scheduling import Bench
from tp_plugins.batch import BLOCK_SIZE
from tp_plugins.cache import block_bytes
from tp_runtime import ConfigError
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import make_executor_config
from tp_runtime.loader.memory_pool import MemoryPool
from tp_runtime.options import Options
from tp_workers.protocol.messages import ModelLoaded

SHAPES = Path(__file__).parents[3] / "benchmarks/shapes"
LENGTH = 32768
CONFIGS = {
    "gemma3": {},
    "gemma3-27b": dict(num_hidden_layers=62, num_attention_heads=32, num_key_value_heads=16, sliding_window=1024),
    "gemma4": {},
}


def executor_config(folder, **given):
    options = Options(dtype="bfloat16", **given)
    return make_executor_config(Checkpoint.open(folder, dummy=True), options, "cuda"), options


def bytes_held(config):
    """On all ranks, by a request that is decoding its last tokens."""
    bench = Bench(blocks=20_000, max_tokens=config.limits.tokens, cache_groups=config.limits.cache_groups)
    request = bench.add(prompt=range(LENGTH - 10), tokens=10)
    while len(bench.sampled(request)) < 9:
        bench.step()
    blocks = bench.scheduler.kv_cache_manager.num_blocks_held(request)
    return sum(blocks * block_bytes(rank.limits.groups) for rank in config.ranks)


def bytes_needed(folder):
    """From the attention modules that transformers builds."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder))
    owners = [layer.self_attn for layer in model.layers if not getattr(layer.self_attn, "is_kv_shared_layer", False)]
    return sum(2 * 2 * owner.k_proj.out_features * (owner.sliding_window or LENGTH) for owner in owners)


@pytest.mark.parametrize(
    ("name", "ranks"), [*((name, 1) for name in (*CONFIGS, "gemma3-12b", "gemma4-12b", "gemma4-e4b")), ("gemma3", 3)]
)
def test_a_gemma_sequence_holds_within_a_fifth_of_what_its_layer_types_need(tmp_path, name, ranks):
    folder = tmp_path if name in CONFIGS else SHAPES / name
    if name in CONFIGS:
        transformers.AutoConfig.for_model(f"{name[:6]}_text", **CONFIGS[name]).save_pretrained(folder)
    config, _ = executor_config(folder, max_model_len=LENGTH, tensor_parallel_size=ranks)
    assert 1 <= bytes_held(config) / bytes_needed(folder) <= 1.2


def test_a_qwen3_5_sequence_holds_one_state_and_the_kv_of_its_attention_layers():
    config, _ = executor_config(SHAPES / "qwen3.5-9b", max_model_len=LENGTH)
    state, attention = config.limits.groups
    assert attention.layer_bytes * len(attention.layers) == 8 * BLOCK_SIZE * 2 * 4 * 256 * 2 < state.layer_bytes
    assert bytes_held(config) == (24 + LENGTH // BLOCK_SIZE) * state.layer_bytes  # so a block is one layer's state


def test_a_window_that_no_request_outgrows_needs_no_table_of_its_own():
    config, _ = executor_config(SHAPES / "gemma3-12b", max_model_len=1024)
    assert [(len(group.layers), group.width) for group in config.limits.groups] == [(48, 1)]


def test_the_pool_is_sized_by_what_each_layer_type_holds():
    def fit(num_blocks, **given):
        config, options = executor_config(SHAPES / "gemma3-12b", max_num_batched_tokens=1024, **given)
        return MemoryPool.fit(config, options, [ModelLoaded(num_blocks, 4 << 20)], options.max_model_len)

    sliding = 5 * (2048 // BLOCK_SIZE + 2)  # a block holds 8 layers, and 40 hold their window and one step
    assert fit(10_000, num_gpu_blocks_override=100).num_kv_blocks == 100 * (1 + 5)
    assert fit(1000, max_model_len=LENGTH).adapter_blocks.start == LENGTH // BLOCK_SIZE + sliding
    with pytest.raises(ConfigError, match=f"room for {(599 - sliding) * BLOCK_SIZE} tokens and needs {LENGTH}"):
        fit(600, max_model_len=LENGTH)

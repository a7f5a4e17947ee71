"""Every kind of RoPE against transformers, and the context that each gives."""

import pytest
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.models import all_logprobs, load, random_model, random_prompts, tiny_config
from tests.support.scoring import score
from tp_runtime import ConfigError
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import context_length
from tp_runtime.options import Options

YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32)
LLAMA3 = dict(rope_type="llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0)
LONG = dict(
    rope_type="longrope", original_max_position_embeddings=16, factor=4.0, short_factor=[1.0, 1.5] * 4,
    long_factor=[2.0, 5.0] * 4,
)  # fmt: skip
DYNAMIC = dict(rope_type="dynamic", factor=4.0)
# With max_position_embeddings=64: the parameters, the default length and the longest.
KINDS = {
    "default": ({}, 64, 64),
    "linear": (dict(rope_type="linear", factor=2.0), 64, 128),
    "dynamic": (DYNAMIC, 64, 256),
    "llama3": (dict(LLAMA3, original_max_position_embeddings=16), 64, 64),
    "yarn": (YARN, 128, 128),
    "yarn-mscale": (dict(YARN, mscale=2.0, mscale_all_dim=0.5, beta_fast=4.0, truncate=False), 128, 128),
    "yarn-attention-factor": (dict(YARN, attention_factor=0.7), 128, 128),
    "longrope": (LONG, 16, 64),
    "proportional": (dict(rope_type="proportional", partial_rotary_factor=0.5, factor=2.0), 64, 128),
}


def _save(folder, model_type, rope, **settings):
    config = tiny_config(model_type, max_position_embeddings=64, rope_parameters=rope, **settings)
    random_model(config).save_pretrained(folder)
    return folder


def _check(model, length):
    (tokens,) = random_prompts([length])
    ours = score(model, tokens, decoded=2, max_model_len=length)
    torch.testing.assert_close(ours, all_logprobs(load(model), tokens), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_at_its_default_length_and_its_longest(tmp_path, kind):
    rope, default, longest = KINDS[kind]
    checkpoint = Checkpoint.open(_save(tmp_path, "llama", rope | {"rope_theta": 100.0}))
    assert context_length(checkpoint, Options()) == default
    with pytest.raises(ConfigError, match=f"only {longest} positions"):
        context_length(checkpoint, Options(max_model_len=longest + 1))
    for length in {default, longest}:
        _check(tmp_path, length)


def test_every_kind_that_transformers_has_is_tested():
    assert {rope.get("rope_type", "default") for rope, *_ in KINDS.values()} == {"default", *ROPE_INIT_FUNCTIONS}


@pytest.mark.parametrize("rope", [{}, dict(LONG, short_factor=[1.0, 1.5] * 2, long_factor=[2.0, 5.0] * 2)])
def test_on_half_of_each_head(tmp_path, rope):
    _check(_save(tmp_path, "phi3", rope | {"partial_rotary_factor": 0.5}, original_max_position_embeddings=16), 40)


@pytest.mark.parametrize("rope", [DYNAMIC, YARN])
@pytest.mark.parametrize("model_type", ["gemma3_text", "olmo3"])
def test_in_the_global_layers_alone(tmp_path, model_type, rope):
    by_type = {"sliding_attention": {"rope_theta": 50.0}, "full_attention": rope | {"rope_theta": 900.0}}
    _check(_save(tmp_path, model_type, by_type, layer_types=list(by_type), sliding_window=8, head_dim=16), 100)

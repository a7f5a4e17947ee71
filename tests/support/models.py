"""Tiny models and adapters, written by transformers and PEFT, and those libraries' answers."""

import copy
import functools
import os
import random
import zlib
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 301
EOS = 256
SMOL = os.environ.get("TP_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")  # a folder, on a machine with no hub
ALL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

# No size divides evenly over 2, 3 and 4 ranks.
_SHAPE = dict(
    vocab_size=VOCABULARY, hidden_size=96, intermediate_size=170, num_hidden_layers=2, num_attention_heads=6,
    num_key_value_heads=3, max_position_embeddings=512, initializer_range=0.1, eos_token_id=EOS, bos_token_id=None,
    pad_token_id=None,
)  # fmt: skip
_LLAMA3_ROPE = dict(
    rope_type="llama3", rope_theta=500.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=64,
)  # fmt: skip
_YARN = dict(rope_type="yarn", rope_theta=500.0, factor=8.0, original_max_position_embeddings=64)
_LONGROPE = dict(
    rope_type="longrope", rope_theta=500.0, partial_rotary_factor=0.75,
    short_factor=[1.0, 1.1, 1.2, 1.3, 1.4, 1.5], long_factor=[1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
)  # fmt: skip
_SLIDING, _FULL = "sliding_attention", "full_attention"
_HYBRID = dict(layer_types=[_SLIDING, _FULL], sliding_window=24)
_GEMMA3 = dict(_HYBRID, head_dim=32, query_pre_attn_scalar=24, rope_scaling=dict(rope_type="linear", factor=8.0))
_GEMMA4 = dict(_HYBRID, head_dim=16, global_head_dim=32, final_logit_softcapping=3.0)
_GEMMA4_E = dict(
    _GEMMA4, num_hidden_layers=4, layer_types=[_SLIDING, _FULL] * 2, num_kv_shared_layers=2, use_double_wide_mlp=True,
    hidden_size_per_layer_input=16, vocab_size_per_layer_input=VOCABULARY,
)  # fmt: skip
_QWEN3_5 = dict(
    num_hidden_layers=3, layer_types=["linear_attention", _FULL, "linear_attention"], head_dim=32,
    num_key_value_heads=2, linear_num_key_heads=2, linear_num_value_heads=6, linear_key_head_dim=16,
    linear_value_head_dim=24,
)  # fmt: skip
_GRANITE = dict(embedding_multiplier=3.0, attention_multiplier=0.1, residual_multiplier=0.4, logits_scaling=2.0)
# A line here or in MOE_FAMILIES puts a family through tests/runtime/models/test_conformance.py and its GPU twin.
FAMILIES = {
    "llama": ("llama", dict(attention_bias=True, mlp_bias=True, rope_parameters=_LLAMA3_ROPE)),
    "llama-tied": ("llama", dict(tie_word_embeddings=True)),
    "qwen2": ("qwen2", dict(tie_word_embeddings=True, use_sliding_window=True, sliding_window=40, max_window_layers=1)),
    "qwen3": ("qwen3", dict(head_dim=32, num_key_value_heads=2)),
    "mistral": ("mistral", dict(sliding_window=24, num_key_value_heads=1)),
    "gemma3": ("gemma3_text", dict(_GEMMA3, final_logit_softcapping=3.0)),
    "gemma4": ("gemma4_text", _GEMMA4_E),
    "gemma4-unified": ("gemma4_unified_text", dict(_GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=1)),
    "granite": ("granite", dict(_GRANITE, attention_bias=True, mlp_bias=True)),
    "ministral": ("ministral", dict(_HYBRID, head_dim=16)),
    "ministral3": ("ministral3", dict(head_dim=16, rope_parameters=dict(_YARN, llama_4_scaling_beta=0.5))),
    "olmo3": ("olmo3", dict(_HYBRID, num_key_value_heads=2, rope_scaling=_YARN)),
    "phi3": ("phi3", dict(sliding_window=40, original_max_position_embeddings=256, rope_parameters=_LONGROPE)),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "smollm3": ("smollm3", dict(no_rope_layers=[1, 0], use_sliding_window=True, sliding_window=24)),
}
_EXPERTS = dict(num_experts=5, num_experts_per_tok=2, moe_intermediate_size=72)
_LOCAL_EXPERTS = dict(num_local_experts=5, num_experts_per_tok=2, intermediate_size=72)
MOE_FAMILIES = {
    "gemma4-moe": (
        "gemma4_text",
        dict(_GEMMA4, **_EXPERTS, enable_moe_block=True, top_k_experts=2, hidden_size_per_layer_input=0),
    ),
    "gpt_oss": (
        "gpt_oss",
        dict(_LOCAL_EXPERTS, **_HYBRID, head_dim=16, swiglu_limit=1.5, rope_parameters=dict(_YARN, truncate=False)),
    ),
    "mixtral": ("mixtral", dict(_LOCAL_EXPERTS, sliding_window=24)),
    "qwen3_5_moe": ("qwen3_5_moe_text", dict(_QWEN3_5, **_EXPERTS, shared_expert_intermediate_size=50)),
    "qwen3_moe": ("qwen3_moe", dict(_EXPERTS, mlp_only_layers=[0])),
}
ALL_FAMILIES = FAMILIES | MOE_FAMILIES
ADAPTERS = {
    "lora": dict(r=4, lora_alpha=8, target_modules=ALL),
    "dora": dict(r=20, lora_alpha=16, target_modules=ALL, use_dora=True),
    "partial": dict(r=9, lora_alpha=4, target_modules=["v_proj", "down_proj"], use_dora=True, use_rslora=True),
}
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def byte_tokenizer():
    """One token a byte, so that most characters outside ASCII take several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", chat_template=_TEMPLATE)
    tokenizer.add_tokens([f"[{index}]" for index in range(len(tokenizer), VOCABULARY)])
    return tokenizer


def load(model, dtype=torch.float32, device=None):
    """In plain PyTorch. By default, transformers may fetch kernels from the hub."""
    options = dict(dtype=dtype, device_map=device, use_kernels=False)
    return transformers.AutoModelForCausalLM.from_pretrained(model, **options).eval()


def tiny_config(kind, **settings):
    return transformers.AutoConfig.for_model(kind, **copy.deepcopy(_SHAPE | settings))


def random_model(config, auto_class=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # most heads would forget within a token, which would hide a lost state
            tensor.copy_(torch.linspace(-5, 0, len(tensor)))
        # Biases, norms and scalars start as constants, which would hide mistakes.
        if tensor.dim() == 1 or (name.endswith("_bias") and ".experts." in name):
            tensor += 0.1 * torch.randn_like(tensor)
    return model.eval()


def write_adapter(model, folder, strength=0.05, **config):
    """Have PEFT save an adapter whose trainable tensors have all moved from where they start."""
    torch.manual_seed(zlib.crc32(repr(sorted(config.items())).encode()))
    adapted = get_peft_model(load(model), LoraConfig(task_type="CAUSAL_LM", **config))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += strength * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return Path(folder)


def reference(model, adapter=None, dtype=torch.float32, device=None):
    base = load(model, dtype, device)
    return PeftModel.from_pretrained(base, adapter).eval() if adapter else base


@torch.no_grad()
def all_logprobs(reference_model, tokens):
    """[len(tokens), vocabulary]: the distribution after each token."""
    logits = reference_model(torch.tensor([tokens], device=reference_model.device)).logits[0]
    return logits.float().log_softmax(-1).cpu()


def token_logprobs(reference_model, tokens):
    """The log-probability of each token after the first."""
    return all_logprobs(reference_model, tokens)[range(len(tokens) - 1), tokens[1:]]


def random_prompts(lengths, seed=0, vocabulary=VOCABULARY):
    generator = random.Random(seed)
    return [[generator.randrange(vocabulary) for _ in range(length)] for length in lengths]


class Zoo:
    """Writes each model and adapter once."""

    def __init__(self, folder):
        self._folder = folder
        self.model, self.adapters = functools.cache(self._model), functools.cache(self._adapters)
        self.reference = functools.cache(self._reference)

    def _model(self, family):
        kind, settings = ALL_FAMILIES[family]
        model = random_model(tiny_config(kind, **settings))
        model.save_pretrained(self._folder / family, max_shard_size="300KB" if family == "qwen3" else "1GB")
        if kind == "llama":
            byte_tokenizer().save_pretrained(self._folder / family)
        return self._folder / family

    def _adapters(self, family):
        return {
            name: write_adapter(self.model(family), self._folder / f"{family}-{name}", **config)
            for name, config in ADAPTERS.items()
        }

    def _reference(self, family, adapter=None):
        return reference(self.model(family), adapter and self.adapters(family)[adapter])

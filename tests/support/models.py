"""Tiny models and adapters, written by transformers and PEFT, and those libraries' answers."""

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
)  # fmt: skip
_LLAMA3_ROPE = dict(
    rope_type="llama3", rope_theta=500.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=64,
)  # fmt: skip
FAMILIES = {
    "llama": ("llama", dict(attention_bias=True, mlp_bias=True, rope_parameters=_LLAMA3_ROPE)),
    "llama-tied": ("llama", dict(tie_word_embeddings=True)),
    "qwen2": ("qwen2", dict(tie_word_embeddings=True, use_sliding_window=True, sliding_window=40, max_window_layers=1)),
    "qwen3": ("qwen3", dict(head_dim=32, num_key_value_heads=2)),
    "mistral": ("mistral", dict(sliding_window=24, num_key_value_heads=1)),
}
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
        kind, settings = FAMILIES[family]
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **_SHAPE | settings)
        )
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.dim() == 1:  # biases and norms start as constants, which would hide mistakes
                    parameter += 0.1 * torch.randn_like(parameter)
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

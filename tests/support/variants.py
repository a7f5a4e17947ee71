"""Every kind of adapter that PEFT can write for these models, written by PEFT."""

import copy
import json
import warnings
import zlib
from dataclasses import dataclass, field

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.models import ALL, VOCABULARY, load
from tests.support.unfused import unfuse

ENDS = ["embed_tokens", "lm_head"]
NORMS = [
    "norm", "q_norm", "k_norm", "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm",
    "post_feedforward_layernorm", "per_layer_projection_norm", "post_per_layer_input_norm",
    "post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2",
]  # fmt: skip
ADDED = [VOCABULARY, VOCABULARY + 1, VOCABULARY + 2]


@dataclass(frozen=True)
class Variant:
    config: dict
    saving: dict = field(default_factory=dict)  # for save_pretrained
    vocabulary: int = VOCABULARY
    dtype: torch.dtype = torch.float32
    moved_base: bool = False  # the embedding and head were trained too, with no trace in the configuration
    old: bool = False  # the configuration has only the fields of 2023
    unfused: bool = False  # each expert is a module


def _variant(vocabulary=VOCABULARY, dtype=torch.float32, moved_base=False, old=False, saving=None, **config):
    config = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"]} | config
    return Variant(config, saving or {}, vocabulary, dtype, moved_base, old)


_WHOLE = {"save_embedding_layers": True}
_BOTH_WAYS = {
    "rank-1": _variant(r=1, lora_alpha=1, target_modules=ALL),
    "rank-256": _variant(r=256, lora_alpha=64, target_modules=["k_proj", "o_proj"]),
    "rslora": _variant(r=13, lora_alpha=3, use_rslora=True, target_modules="all-linear"),
    "patterns": _variant(
        target_modules=ALL,
        rank_pattern={"layers.1.self_attn.q_proj": 17, "q_proj": 2, r"^model\.layers\.0\.mlp\.(up|down)_proj": 9},
        alpha_pattern={"v_proj": 20, r"0\..*\.down_proj": 1.5},
    ),
    "layers": _variant(
        target_modules=ALL, layers_to_transform=[1], layers_pattern="layers", exclude_modules=["k_proj"]
    ),
    "regex": _variant(target_modules=r".*\.0\..*(v|up)_proj"),
    "bias-all": _variant(bias="all"),
    "bias-lora-only": _variant(bias="lora_only", target_modules=["k_proj", "o_proj", "up_proj"]),
    "embedding": _variant(target_modules=["embed_tokens"], r=11),
    "head": _variant(target_modules=["lm_head", "v_proj"]),
    "ends-tied": _variant(target_modules=ENDS, ensure_weight_tying=True),
    "ends-no-copies": _variant(target_modules=ENDS, saving={"save_embedding_layers": False}),
    "ends-moved": _variant(target_modules=ENDS, moved_base=True),
    "embedding-moved": _variant(target_modules=["embed_tokens"], moved_base=True),
    "ends-added": _variant(target_modules=ENDS, vocabulary=VOCABULARY + 3),
    "saved-added": _variant(modules_to_save=[*ENDS, "norm", "post_attention_layernorm"], vocabulary=VOCABULARY + 3),
    "tokens": _variant(trainable_token_indices=[300, 3, 150, 7]),
    "tokens-and-head": _variant(target_modules=["lm_head"], trainable_token_indices=[3, 299]),
    "bfloat16": _variant(dtype=torch.bfloat16, r=8, target_modules=ALL),
    "pickle": _variant(saving={"safe_serialization": False}, dtype=torch.float16),
}
VARIANTS = {
    **_BOTH_WAYS,
    **{
        f"{name}-dora": Variant(**vars(v) | {"config": v.config | {"use_dora": True}}) for name, v in _BOTH_WAYS.items()
    },
    "lora-bias": _variant(lora_bias=True, target_modules=[*ALL, "lm_head"]),
    "lora-bias-and-all": _variant(lora_bias=True, bias="all"),
    "lora-bias-added": _variant(
        lora_bias=True,
        target_modules=["lm_head"],
        vocabulary=VOCABULARY + 3,
        saving=_WHOLE,
        modules_to_save=["embed_tokens"],
    ),
    "saved-embedding": _variant(modules_to_save=["embed_tokens"], saving=_WHOLE),
    "saved-head": _variant(modules_to_save=["lm_head"]),
    "saved-tied": _variant(modules_to_save=ENDS, ensure_weight_tying=True),
    "saved-norms": _variant(modules_to_save=["input_layernorm", "k_norm"]),
    "saved-every-norm": _variant(modules_to_save=NORMS),
    "resized": _variant(vocabulary=VOCABULARY + 3, saving=_WHOLE),
    "shortened": _variant(vocabulary=VOCABULARY - 2, modules_to_save=ENDS),
    "shortened-factors": _variant(
        vocabulary=VOCABULARY - 2, target_modules=ENDS, saving={"save_embedding_layers": False}
    ),
    "tokens-each": _variant(trainable_token_indices={"embed_tokens": [1, 200], "lm_head": [5, 200, 290]}),
    "tokens-added": _variant(vocabulary=VOCABULARY + 3, trainable_token_indices=[9, *ADDED], saving=_WHOLE),
    "tokens-added-alone": _variant(
        vocabulary=VOCABULARY + 3,
        trainable_token_indices=dict.fromkeys(ENDS, ADDED),
        saving={"save_embedding_layers": False},
    ),
    "old": _variant(old=True, saving={"safe_serialization": False}),
}
_FACTORS = {"r": 4, "lora_alpha": 8}
_PARAMETERS = ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight", "router.weight"]
MOE_VARIANTS = {
    # Where PEFT takes this to include the fused experts, it doubles the rank of gate_up_proj.
    "all-linear-7": _variant(r=7, lora_alpha=3, use_rslora=True, target_modules="all-linear"),
    "parameters": _variant(target_modules=["q_proj", "proj", "shared_expert_gate"], target_parameters=_PARAMETERS),
    "each-expert-dora": Variant(_FACTORS | {"target_modules": ALL, "use_dora": True}, unfused=True),
    "some-experts": Variant(_FACTORS | {"target_modules": r".*experts\.(1\.up|[14]\.down)_proj"}, unfused=True),
}
_EVERY = VARIANTS | MOE_VARIANTS
_OLD_FIELDS = ("base_model_name_or_path", "bias", "lora_alpha", "peft_type", "r", "target_modules", "task_type")


def _base(model, variant, dtype=torch.float32):
    base = load(model, dtype)
    if variant.vocabulary != VOCABULARY:
        base.resize_token_embeddings(variant.vocabulary, mean_resizing=False)
    return unfuse(base) if variant.unfused else base


@torch.no_grad()
def write_variant(model, folder, name):
    variant = _EVERY[name]
    torch.manual_seed(zlib.crc32(name.encode()))
    base = _base(model, variant)
    if variant.moved_base:
        for end in (base.get_input_embeddings(), base.get_output_embeddings()):
            end.weight += 0.05 * torch.randn_like(end.weight)
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **copy.deepcopy(variant.config)))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
                parameter.data = parameter.data.to(variant.dtype)
        adapted.save_pretrained(folder, **variant.saving)
    if variant.old:
        path = folder / "adapter_config.json"
        config = {name: value for name, value in json.loads(path.read_text()).items() if name in _OLD_FIELDS}
        path.write_text(json.dumps(config | {"enable_lora": None, "merge_weights": False, "fan_in_fan_out": False}))
    return folder


def variant_reference(model, folder, name, dtype=torch.float32):
    """PEFT's model, loaded from the files as a user would."""
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(_base(model, _EVERY[name], dtype), folder).eval()


def variant_prompt(name, length):
    """It has tokens from both halves of the vocabulary, those that some variant trains, and this one's last."""
    last = _EVERY[name].vocabulary - 1 if name else VOCABULARY - 1
    generator = torch.Generator().manual_seed(zlib.crc32(str(name).encode()))
    drawn = torch.randint(VOCABULARY - 2, (length - 8,), generator=generator).tolist()
    return [*drawn, 3, last, 200, 5, 9, last - 1, 1, 150]

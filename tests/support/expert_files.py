"""Checkpoints of tiny mixtures of experts, plain and quantised."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.models import MOE_FAMILIES, random_model, tiny_config

WEIGHTS, ADAPTER = "model.safetensors", "adapter_model.safetensors"


def edited(source, folder, edit=None, **config):
    """A copy of a model or an adapter, with `edit` applied to its tensors and these fields in its configuration."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights, settings = (WEIGHTS, "config.json") if (folder / WEIGHTS).exists() else (ADAPTER, "adapter_config.json")
    if edit:
        save_file(
            {key: value.contiguous() for key, value in edit(load_file(source / weights)).items()}, folder / weights
        )
    (folder / settings).write_text(json.dumps(json.loads((source / settings).read_text()) | config))
    return folder


def written(family, folder, fused=False, **changes):
    kind, settings = MOE_FAMILIES[family]
    random_model(tiny_config(kind, **settings | changes)).save_pretrained(folder, save_original_format=not fused)
    return folder


def write_block_fp8(folder, fused=False):
    """The checkpoint, and a plain one with the values that it stands for."""

    def in_blocks(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            *experts, rows, columns = tensors[key].shape
            scales = (1 + torch.rand(*experts, -(-rows // 128), -(-columns // 128))) / 200
            each = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]
            codes = (tensors[key] / each).to(torch.float8_e4m3fn)
            tensors[key], tensors[f"{key}_scale_inv"], real[key] = codes, scales, codes.float() * each
        return tensors

    real, source = {}, written("qwen3_moe", folder / "source", fused, hidden_size=144, moe_intermediate_size=280)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    model = edited(source, folder / "fp8", in_blocks, quantization_config=settings)
    rounded = edited(source, folder / "rounded", lambda tensors: tensors | real)
    return model, rounded


def write_mxfp4(folder):
    """The checkpoint, and a plain one with what transformers unpacks from it."""

    def pack(tensors):
        for key in [key for key in tensors if re.search(r"experts\.\w+_proj$", key)]:
            experts, inputs, outputs = tensors.pop(key).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
            tensors[f"{key}_blocks"], tensors[f"{key}_scales"] = blocks, scales
            real[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return tensors

    real, source = {}, written("gpt_oss", folder / "source", intermediate_size=128)
    model = edited(source, folder / "mxfp4", pack, quantization_config={"quant_method": "mxfp4"})
    unpacked = edited(source, folder / "unpacked", lambda tensors: tensors | real)
    return model, unpacked


def write_one_busy_expert(family, folder):
    """Every embedding shares a large first value, and the routers send each sign of it to an expert of its own."""

    def steer(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 10
        for key in tensors:
            if re.search(r"\.(gate|router|router\.proj)\.weight$", key):
                tensors[key][3, 0], tensors[key][1, 0] = 100, -100
        return tensors

    top_k = dict.fromkeys(MOE_FAMILIES[family][1].keys() & {"num_experts_per_tok", "top_k_experts"}, 1)
    source = written(family, folder / "source", tie_word_embeddings=False, **top_k)  # or Gemma's logits saturate
    return edited(source, folder / "steered", steer)

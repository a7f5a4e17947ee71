"""Quantisation written from the formats' definitions, on transformers' models, and writers of checkpoints."""

import json
import shutil

import torch
import transformers
from peft import PeftModel
from safetensors.torch import save_file

from tests.support.local import LocalRank
from tests.support.models import VOCABULARY, load
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import describe_shards
from tp_runtime.options import Options
from tp_workers.runner.model_runner import load_weights
from tp_workers.weights.loaders import Context
from tp_workers.weights.sources import Files

FP8 = torch.float8_e4m3fn
CPU = torch.device("cpu")


def write_model(folder, hidden, inner):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=hidden, intermediate_size=inner, num_hidden_layers=1, head_dim=64,
        num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=128, initializer_range=0.1,
    )  # fmt: skip
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def linears(model):
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and name != "lm_head"
    }


def fp8(values, scale):
    return (values / scale).clamp(-448, 448).to(FP8)


def round_fp8(values):
    scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 448
    return fp8(values, scale).float() * scale


def round_fp8_groups(values):
    return torch.cat([round_fp8(group) for group in values.split(128, -1)], -1)


def round_int8(values):
    scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
    return (values / scale).round() * scale


def w4a8_channels(weight):
    """Codes, s1 and the scaled zero, and the weight that they stand for."""
    s1 = (weight.amax(1, keepdim=True) - weight.amin(1, keepdim=True)) / 15
    zero = (-weight.amin(1, keepdim=True) / s1).round() * s1
    codes = ((weight + zero) / s1).round().clamp(0, 15)
    return (codes, s1, zero), codes * s1 - zero


def w4a8_groups(weight):
    """Codes, s1, s2 and z2, and the weight that they stand for."""
    s1, parts = weight.abs().amax(1, keepdim=True) / 119, []
    for group in (weight / s1).round().split(128, 1):
        z2 = group.amin(1, keepdim=True)
        s2 = ((group.amax(1, keepdim=True) - z2) / 15).round().clamp(min=1)
        codes = ((group - z2) / s2).round().clamp(0, 15)
        parts.append((codes, s2, z2, (codes * s2 + z2) * s1))
    codes, s2, z2, real = (torch.cat(column, 1) for column in zip(*parts, strict=True))
    return (codes, s1, s2, z2), real


# How each value of `quantization` rounds a weight, and an input.
AT_LOAD = {
    "fp8": (round_fp8, round_fp8),
    "w4a8": (lambda weight: w4a8_channels(weight)[1], round_int8),
    "w4a8-g128": (lambda weight: w4a8_groups(weight)[1], round_int8),
}


def dequantized(folder, weights, round_input=None, adapter=None, dtype=torch.float32):
    """The model with other weights, by module. `round_input(name, x)` acts on the base layers' inputs alone."""
    model = load(folder, dtype)
    for name, module in linears(model).items():
        module.weight.data = weights[name].to(dtype)
        if round_input:
            module.register_forward_pre_hook(lambda _, given, name=name: round_input(name, given[0].float()).to(dtype))
    return PeftModel.from_pretrained(model, adapter).eval() if adapter else model


def rounded_weights(folder, quantization):
    return {name: AT_LOAD[quantization][0](module.weight.data) for name, module in linears(load(folder)).items()}


def shards(folder, ranks, **options):
    return describe_shards(Checkpoint.open(folder), Options(tensor_parallel_size=ranks, **options), "cpu")


def input_rounding(folder, quantization, ranks):
    """A row layer's input is rounded by each rank on its own."""
    widths = {}
    for shard in shards(folder, ranks):
        for target in filter(lambda target: target.columns, shard.targets):
            widths.setdefault(target.name, []).append(len(target.columns))
    rounding = AT_LOAD[quantization][1]
    return lambda name, x: torch.cat([rounding(part) for part in x.split(widths.get(name, x.shape[-1]), -1)], -1)


def held_weights(folder, ranks, **options):
    """Each linear layer's weight, put together from what the ranks hold."""
    whole = {}
    for shard in shards(folder, ranks, **options):
        stored = load_weights(shard, Context(CPU, Files(), {}), lambda loaded: None)
        for target in filter(lambda target: target.kind == "linear" and target.name != "lm_head", shard.targets):
            inputs = {role: stored[value] for role, value in target.weights.items()}
            rows = target.gemm.dense_rows(inputs, target.first_row, target.first_row + len(target.rows))
            columns = target.columns.slice if target.columns else slice(None)
            whole.setdefault(target.name, torch.full(target.shape, torch.nan))[target.rows.slice, columns] = rows
    return whole


def local_logprobs(folder, tokens, engine="cpu", device=CPU, **options):
    """[len(tokens), vocabulary], on one rank in this process."""
    rank = LocalRank(folder, device, **{"dtype": "float32"} | options)
    batch = rank.metadata_builder.build(rank.sequences(tokens, [len(tokens)], [0], [0]))
    (hidden,) = rank.program(engine)(batch, batch.tokens)
    return rank.program(engine, "head")(batch, hidden)[0].float().log_softmax(1).cpu()


def distance(ours, theirs):
    return (ours - theirs).square().mean().sqrt().item()


def save_checkpoint(folder, original, modules, settings=None, file="model.safetensors"):
    """A copy of `original` in which each module's weight gives way to some tensors, by their last name."""
    folder.mkdir(exist_ok=True)
    shutil.copy(original / "config.json", folder)
    if settings:
        edit_config(folder, quantization_config=settings)
    state = load(original).state_dict()
    for name, tensors in modules.items():
        del state[f"{name}.weight"]
        state |= {f"{name}.{role}": tensor for role, tensor in tensors.items()}
    if file.endswith(".safetensors"):
        save_file({name: tensor.contiguous().clone() for name, tensor in state.items()}, folder / file)
    else:
        torch.save(state, folder / file)
    return folder


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

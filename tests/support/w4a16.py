"""Writers of AWQ, GPTQ and compressed-tensors checkpoints with 4-bit weights, from the formats' definitions."""

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from tests.support import quantized as q
from tests.support.models import load

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def to_words(values, order=range(8), less=0):
    """[n, m] -> int32 [n, m / 8]. Nibble i of a word is value order[i] of its eight."""
    eights = torch.nn.functional.pad(values.long(), (0, -values.shape[1] % 8)).unflatten(1, (-1, 8))
    return (sum(eights[..., index] << 4 * place for place, index in enumerate(order)) - less).int()


def awq(codes, scales, zeros, g_idx):
    return {"qweight": to_words(codes.T, AWQ_ORDER), "qzeros": to_words(zeros.T, AWQ_ORDER), "scales": scales.T}


def gptq_v2(codes, scales, zeros, g_idx):
    return {"qweight": to_words(codes).T, "qzeros": to_words(zeros.T), "scales": scales.T, "g_idx": g_idx.int()}


def gptq(codes, scales, zeros, g_idx):
    """As AutoGPTQ reads it, and with the biases of zeros that it once gave every layer."""
    return gptq_v2(codes, scales, (zeros - 1) % 16, g_idx) | {"bias": torch.zeros(len(codes)).half()}


def gptqmodel(codes, scales, zeros, g_idx):
    return gptq_v2(codes, scales, zeros, g_idx) | {"qzeros": to_words(zeros.T, less=0x11111111)}


def pack_quantized(codes, scales, zeros, g_idx):
    return {
        "weight_packed": pack_to_int32((codes - 8).to(torch.int8), 4),
        "weight_zero_point": pack_to_int32((zeros - 8).to(torch.int8), 4, packed_dim=0),
        "weight_scale": scales,
        "weight_g_idx": g_idx.int(),
        "weight_shape": torch.tensor(codes.shape),
    }


def compressed(inputs=None, targets=("Linear",), **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": False} | weights
    group = {"targets": list(targets), "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}


def quantize(weight, group_size, act_order, dtype):
    """Codes, scales, zero points and g_idx. Some scales are negative, and the first zero points are 0 and 15."""
    columns = weight.shape[1]
    g_idx = torch.arange(columns) // (columns if group_size == -1 else group_size)
    if act_order:
        g_idx = g_idx[torch.randperm(columns, generator=torch.Generator().manual_seed(columns))]
    tops = torch.stack([weight[:, g_idx == group].abs().amax(1) for group in range(g_idx.max() + 1)], 1)
    generator = torch.Generator().manual_seed(len(weight))
    scales = (tops / 7 * (torch.rand(tops.shape, generator=generator) - 0.2).sign()).to(dtype)
    zeros = torch.randint(6, 10, tops.shape, generator=generator)
    zeros[0], zeros[2] = 0, 15
    return ((weight / scales[:, g_idx]).round().long() + zeros[:, g_idx]).clamp(0, 15), scales, zeros, g_idx


def modules_of(original, writer, group_size=128, act_order=False, dtype=torch.float16):
    """Each linear module's tensors, and the weight that they stand for."""
    modules, real = {}, {}
    for name, module in q.linears(load(original)).items():
        codes, scales, zeros, g_idx = quantize(module.weight.data, group_size, act_order, dtype)
        modules[name], real[name] = (
            writer(codes, scales, zeros, g_idx),
            (codes - zeros[:, g_idx]) * scales.float()[:, g_idx],
        )
        if module.bias is not None:
            modules[name]["bias"] = module.bias.data
    return modules, real


def write_gptq(folder, original, group_size=128, act_order=True):
    """The checkpoint, and its dequantised weights."""
    modules, real = modules_of(original, gptq, group_size, act_order)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "desc_act": act_order}
    return q.save_checkpoint(folder, original, modules, settings), real

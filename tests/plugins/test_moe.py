"""The kernels of the mixture of experts against its reference."""

import pytest
import torch

from tests.support.experts import expert_adapters, expert_weights
from tests.support.kernels import check, limits, make_batch, randn
from tp_plugins.batch import Sequences
from tp_plugins.metadata import MetadataBuilder
from tp_plugins.moe import FusedMoe

EXPERTS, HIDDEN, INNER = 5, 96, 40


def case(device, shape, scheme="dense", inner=INNER, padded=True, dtype=None):
    batch, _ = make_batch(shape, expert_adapters(device, EXPERTS, HIDDEN, inner, dtype), padded=padded)
    inputs = expert_weights(device, EXPERTS, HIDDEN, inner, scheme, dtype, group=32)
    for role, width in (("x", HIDDEN), ("router_logits", EXPERTS)):
        inputs[role] = randn(len(batch.tokens), width, device=device, dtype=dtype)
        inputs[role][len(batch.sequences.tokens) :] = torch.nan
    return batch, inputs


@pytest.mark.parametrize("shape", ["usual-few", "rank-32", "one", "decode", "mixed", "prefill"])
def test_mixed_adapters(kernel_device, shape):
    batch, inputs = case(kernel_device, shape, padded=shape not in ("usual-few", "rank-32"))
    check(FusedMoe(0, top_k=2), batch, **inputs)


@pytest.mark.parametrize("shape", ["usual-few", "usual-mixed"])
@pytest.mark.parametrize("scheme", ["fp8", "fp8_groups", "mxfp4"])
def test_quantized_weights(kernel_device, shape, scheme):
    batch, inputs = case(kernel_device, shape, scheme, inner=96 if scheme == "mxfp4" else INNER, padded=False)
    check(FusedMoe(0, top_k=2, scale_group=32), batch, **inputs)


@pytest.mark.parametrize("inner", [32, 64])
@pytest.mark.parametrize("shape", ["usual-few", "usual-mixed"])
def test_mxfp4_where_a_ranks_part_is_a_single_short_step(kernel_device, shape, inner):
    batch, inputs = case(kernel_device, shape, "mxfp4", inner, padded=False)
    check(FusedMoe(0, top_k=2), batch, **inputs)


@pytest.mark.parametrize("shape", ["usual-few", "decode"])
@pytest.mark.parametrize("activation", ["gelu_tanh", "clamped_swiglu"])
def test_every_optional_input(kernel_device, shape, activation):
    batch, inputs = case(kernel_device, shape, padded=False)
    tokens = len(batch.tokens)
    shapes = {"gate_up_bias": (EXPERTS, 2 * INNER), "down_bias": (EXPERTS, HIDDEN), "expert_scales": (EXPERTS,)}
    shapes |= {"shared": (tokens, HIDDEN), "shared_gate": (tokens, 1)}
    inputs |= {role: randn(*size, device=kernel_device) for role, size in shapes.items()}
    check(FusedMoe(0, top_k=3, renormalize=False, activation=activation, limit=1.0), batch, **inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("experts", "top_k", "hidden", "inner", "scheme"),
    [
        *((128, 8, 2048, 768, scheme) for scheme in ("dense", "fp8", "fp8_groups")),
        (32, 4, 2880, 2880, "mxfp4"),
        (128, 8, 2048, 96, "dense"),  # one of 8 ranks' part, which is a single step of the GEMM's loop
        (32, 4, 2880, 352, "mxfp4"),
    ],
)
def test_every_tiling_at_a_published_size(experts, top_k, hidden, inner, scheme):
    """The sizes are compile-time constants, and ptxas has miscompiled one variant among many right ones."""
    device, op = torch.device("cuda"), FusedMoe(0, top_k, activation="clamped_swiglu" if scheme == "mxfp4" else "silu")
    table = expert_adapters(device, experts, hidden, inner)
    with device:  # the CPU would take long to draw so many
        weights = expert_weights(device, experts, hidden, inner, scheme)
    builder = MetadataBuilder(limits(2048, 4, 16, 1), table)
    grouped = [([1, 2, 3, 4], each * experts // top_k // 4) for each in (4, 16, 32, 100)]  # tokens for each expert
    for adapter_slots, length in (([1], 1), ([0, 3, 4], 1), *grouped):
        count, tokens = len(adapter_slots), len(adapter_slots) * length
        batch = builder.build(Sequences([0] * tokens, [length] * count, [0] * count, adapter_slots, [[0] * 16] * count))
        x, logits = randn(tokens, hidden, device=device), randn(tokens, experts, device=device)
        check(op, batch, x=x, router_logits=logits, **weights)

"""Compiles kernels for cards that this machine lacks, and prints a JSON line for each variant.

python -m tests.support.cross_compile MODEL [OPTIONS AS JSON], without TRITON_INTERPRET.
"""

import dataclasses
import json
import pickle
import sys
import types
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.experts import expert_adapters, expert_weights
from tests.support.kernels import adapter_table, make_batch, randn
from tests.support.local import LocalRank
from tests.support.operators import ROPES, rope_inputs
from tests.support.peers import local_group
from tp_plugins.activation import ActAndMul, Gate
from tp_plugins.adapter_table import GENERAL
from tp_plugins.attention import PagedAttention, prefix
from tp_plugins.batch import BLOCK_SIZE, FLAGS, Sequences
from tp_plugins.cache import CacheGroup, KVCacheSpec
from tp_plugins.compile_workers import Variant
from tp_plugins.epilogue import Epilogue
from tp_plugins.fp8_gemm import Fp8Gemm
from tp_plugins.gemm import Gemm, gated
from tp_plugins.greedy import ArgmaxReduce, PartialArgmax
from tp_plugins.invariant.attention import InvariantAttention
from tp_plugins.invariant.gemm import InvariantGemm
from tp_plugins.invariant.metadata import InvariantMetadataBuilder
from tp_plugins.launcher import Compiler
from tp_plugins.lora import Lora
from tp_plugins.metadata import Limits
from tp_plugins.moe import FusedMoe
from tp_plugins.norm import MeanSquares, RmsNorm
from tp_plugins.qserve_gemm import QServeGemm
from tp_plugins.quantize import FP8, Quantize
from tp_plugins.sampling import TopKTopPSample
from tp_plugins.soft_cap import SoftCap
from tp_plugins.w4a16_gemm import W4A16Gemm


@dataclasses.dataclass
class Driver:
    """As much of one as the compiler asks for."""

    capability: int

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps a target and its kernels for each device

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        """The host code needs CUDA's library."""


def compiler_for(capability, group):
    def report(*, src, metadata, metadata_group, **_):
        assert set(src.fn.do_not_specialize) <= set(src.fn.arg_names), src.name  # Triton ignores a misspelt name
        files = {name.rpartition(".")[2]: path for name, path in metadata_group.items()}
        found = {key: metadata[key] for key in ("name", "shared")} | {
            key: files[key] for key in ("ttgir", "ptx", "cubin")
        }
        print(json.dumps({"capability": capability, "group": group} | found))

    def reaches_a_worker(**arguments):
        variant = Variant.from_hook(**arguments)
        assert pickle.loads(pickle.dumps(variant)).source().hash() == variant.source().hash()
        assert variant.source().fn is arguments["fn"].jit_function

    triton.runtime.driver.set_active(Driver(capability))
    triton.knobs.runtime.jit_cache_hook = reaches_a_worker
    triton.knobs.compilation.listener = report
    return Compiler(pdl=capability >= 90, roomy=capability in (90, 100), compile_only=True)


def compile_model(launcher, model, options):
    rank = LocalRank(model, torch.device("cpu"), **{"dtype": "bfloat16", "max_num_batched_tokens": 1024} | options)
    body, builder = rank.program("cuda"), rank.metadata_builder
    launcher = dataclasses.replace(launcher, fp_fusion=builder.launcher.fp_fusion)
    for tokens, rank_limit in ((1, 16), (64, 16), (64, 32), (64, GENERAL), (1024, 16), (1024, GENERAL)):
        batch = builder.build(Sequences([0], [1], [0], [0], [[0]]), builder.capacity(tokens, tokens > 64))
        batch = dataclasses.replace(batch, rank_limit=rank_limit, launcher=launcher)
        with mock.patch.object(prefix, "uses_cudnn", lambda q, config: config.head_dim == 128):
            (hidden,) = body(batch, batch.tokens)
    logits, *_ = rank.program("cuda", "adapted_head")(batch, hidden)
    ArgmaxReduce().run(batch, {"summaries": PartialArgmax(0, 32).run(batch, {"logits": logits})[0][None]})
    settings = torch.empty(len(logits), 6, dtype=torch.float64)
    TopKTopPSample().run(batch, {"logits": logits.float(), "settings": settings, "bitmasks": logits.int()})


def compile_family_operators(launcher):
    """The forms that share the least code with Llama's."""
    cpu = torch.device("cpu")
    batch, blocks = make_batch("usual-few", adapter_table(cpu))
    batch, x = dataclasses.replace(batch, launcher=launcher), randn(3, 256, device=cpu)
    for form in map(ROPES.get, ("gemma4", "qwen3_5", "olmo3", "ministral3")):
        Epilogue(0, form.rope.widths, tail=form.rope).run(batch, rope_inputs(form, 3, blocks, cpu) | {"x": x})
    Epilogue(0, (256,), tail=Gate("gelu_tanh")).run(batch, {"x": x, "y": x, "up": x})
    Epilogue(0, (224, 32)).run(batch, {"x": x, "y": x})
    Gate("sigmoid").run(batch, {"y": x, "up": x})
    weights = {"weight": x[0], "post_weight": x[0], "layer_scale": x[0, :1]}
    RmsNorm(0, 1e-6, offset=1.0, scale=0.5).run(batch, {"x": x, "residual": x} | weights)
    for plugin in (MeanSquares((128, 64), (256, 64)), SoftCap(cap=30.0), Quantize("fp8", gated="gelu_tanh")):
        plugin.run(batch, {"x": x})


def compile_experts(launcher):
    """Both paths, with the two kinds of GEMM instruction, and the attention sinks of the model that has MXFP4."""
    cpu, dtype = torch.device("cpu"), torch.bfloat16
    for shape, scheme in (("usual-few", "mxfp4"), ("usual-prefill", "fp8"), ("decode", "fp8_groups")):
        depth = 1024 if scheme == "fp8" else 64  # for a loop that is pipelined
        batch, blocks = make_batch(shape, expert_adapters(cpu, 5, depth, 64, dtype))
        batch = dataclasses.replace(batch, launcher=launcher)
        x = randn(len(batch.tokens), depth, device=cpu, dtype=dtype)
        inputs = expert_weights(cpu, 5, depth, 64, scheme) | {"x": x, "router_logits": x[:, :5].contiguous()}
        FusedMoe(0, top_k=2).run(batch, inputs)
    cache = x.new_empty(blocks, 1, BLOCK_SIZE, 32)
    PagedAttention().run(batch, {"q": x, "keys": cache, "values": cache, "sinks": x[0, :2]})


def compile_invariant(launcher):
    """The two kernels that only `batch_invariant` has, at the 8B shape."""
    spec, launcher = KVCacheSpec(8, 128, "bfloat16", 4), dataclasses.replace(launcher, fp_fusion=False)
    builder = InvariantMetadataBuilder(Limits(16, 1, 1, (CacheGroup(spec),)), adapter_table(torch.device("cpu")))
    batch = dataclasses.replace(builder.build(Sequences([0], [1], [0], [0], [[0]])), launcher=launcher)
    x, cache = torch.empty(4096, 4096, dtype=torch.bfloat16), torch.empty(1, 8, BLOCK_SIZE, 128, dtype=torch.bfloat16)
    InvariantAttention().run(batch, {"q": x[:1], "keys": cache, "values": cache})
    InvariantGemm(partials=True).run(batch, {"x": x, "weight": x})


def compile_prefill(launcher):
    """The gate and up GEMM, with a deferred norm, and attention, at the 8B shape."""
    x, cache = torch.empty(1024, 4096, dtype=torch.bfloat16), torch.empty(1, 8, BLOCK_SIZE, 128, dtype=torch.bfloat16)
    batch = dataclasses.replace(make_batch("usual-prefill", adapter_table(x.device))[0], launcher=launcher)
    inputs = {"x": x, "weight": x.new_empty(2 * 14336, 4096), "x_squares": torch.empty(1024, 32)}
    with mock.patch.object(gated, "is_hopper", lambda device: True):
        gated.GatedGemm(Gemm(partials=True), Epilogue(0, (14336, 14336), tail=ActAndMul())).run(batch, inputs)
    PagedAttention().run(batch, {"q": x, "keys": cache, "values": cache})


def compile_all_reduce(launcher):
    """Alone and with the norm, for 8 ranks at the 8B shape."""
    cpu, x = torch.device("cpu"), torch.empty(3, 4096, dtype=torch.bfloat16)
    batch = dataclasses.replace(make_batch("usual-few", adapter_table(cpu))[0], launcher=launcher)
    peers, *_ = local_group(8, 4, 8192, cpu)
    peers.all_reduce(launcher, x)
    peers.all_reduce_norm(batch, RmsNorm(0, 1e-5), {"x": x, "residual": x, "weight": x[0]})


def compile_largest_tiles(launcher):
    """The variants that need the most shared memory at published sizes."""
    cpu, dtype = torch.device("cpu"), torch.bfloat16
    batch = dataclasses.replace(make_batch("usual-prefill", adapter_table(cpu))[0], launcher=launcher)
    x = torch.empty(2048, 4096, dtype=dtype)
    for head_dim in (128, 256, 512):
        cache = x.new_empty(1, 4, BLOCK_SIZE, head_dim)
        PagedAttention().run(batch, {"q": x, "keys": cache, "values": cache})
    InvariantGemm(partials=True).run(batch, {"x": x, "weight": x})
    Lora(0, (4096,)).run(dataclasses.replace(batch, rank_limit=32), {"x": x, "y": x})
    batch, _ = make_batch("usual-few", expert_adapters(cpu, 5, 1024, 64, dtype))
    inputs = expert_weights(cpu, 5, 1024, 64, "dense", dtype) | {"x": x.new_empty(3, 1024)}
    batch = dataclasses.replace(batch, rank_limit=32, launcher=launcher)
    FusedMoe(0, top_k=2).run(batch, inputs | {"router_logits": x.new_empty(3, 5)})


def launch_gemm(launcher, gemm, tokens):
    """At a size where it takes its real tiling, with the quantisation of its input."""
    flags = torch.zeros(FLAGS, dtype=torch.int32)
    batch = types.SimpleNamespace(launcher=launcher, tokens=torch.empty(0), flags=flags, rank_block=16)
    if isinstance(gemm, Gemm):
        x, weight = (torch.empty(rows, 4096, dtype=torch.bfloat16) for rows in (tokens, 4096))
        gemm.run(batch, {"x": x, "weight": weight})
        return
    if isinstance(gemm, W4A16Gemm):
        weights = {
            role: torch.empty(4096, size, dtype=torch.int32) for role, size in (("qweight", 512), ("groups", 32))
        }
        gemm.run(batch, weights | {"x": torch.empty(tokens, 4096, dtype=torch.bfloat16)})
        return
    if isinstance(gemm, Fp8Gemm):
        quantize = Quantize("fp8")
        weights = {"weight": torch.empty(256, 1024, dtype=FP8), "weight_scales": torch.empty(1, 256)}
    else:
        quantize = Quantize("int8")
        weights = {"weight": torch.empty(256, 512, dtype=torch.uint8), "s1_scales": torch.empty(256)}
        weights["groups"] = torch.empty(256, 8, dtype=torch.int16)
    quantized = quantize.run(batch, {"x": torch.empty(tokens, 1024, dtype=getattr(torch, gemm.dtype))})
    gemm.run(batch, weights | dict(zip(quantize.roles, quantized, strict=True)))


def main(model, options="{}"):
    compile_model(compiler_for(90, "model"), model, json.loads(options))
    compile_family_operators(compiler_for(90, "families"))
    compile_experts(compiler_for(90, "experts"))
    compile_prefill(compiler_for(90, "prefill"))
    compile_invariant(compiler_for(90, "invariant"))
    compile_all_reduce(compiler_for(90, "all_reduce"))
    compile_largest_tiles(compiler_for(120, "largest"))  # it has Hopper's PDL, and the least shared memory
    for capability, route in ((90, "auto"), (86, "dequantize")):
        launcher = compiler_for(capability, "gemms")
        for gemm, sizes in (
            (Fp8Gemm("bfloat16", 1024, route=route), (64, 1024)),
            (QServeGemm("bfloat16", 1024), (1, 32, 64, 256)),
            (W4A16Gemm("bfloat16", 4096, partials=True), (1, 16, 32, 128, 1024)),
            (Gemm(partials=True), (1, 64, 128)),
        ):
            for tokens in sizes:
                launch_gemm(launcher, gemm, tokens)
    launch_gemm(compiler_for(90, "gemms"), Fp8Gemm("bfloat16", 1024, route="dequantize"), 64)
    launch_gemm(compiler_for(89, "gemms"), Fp8Gemm("float16", 1024), 1024)  # where `_scaled_mm` cannot serve


if __name__ == "__main__":
    main(*sys.argv[1:])

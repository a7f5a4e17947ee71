"""Compiles kernels for cards that this machine lacks, and prints a JSON line for each variant.

python -m tests.support.cross_compile MODEL [OPTIONS AS JSON], without TRITON_INTERPRET.
"""

import dataclasses
import json
import sys
import types
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.local import LocalRank
from tp_plugins.adapter_table import GENERAL
from tp_plugins.attention import prefix
from tp_plugins.batch import FLAGS, Sequences
from tp_plugins.fp8_gemm import Fp8Gemm
from tp_plugins.gemm import Gemm
from tp_plugins.greedy import ArgmaxReduce, PartialArgmax
from tp_plugins.launcher import Compiler
from tp_plugins.qserve_gemm import QServeGemm
from tp_plugins.quantize import FP8, Quantize
from tp_plugins.sampling import TopKTopPSample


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


def compiler_for(capability, group):
    def report(*, src, metadata, metadata_group, **_):
        assert set(src.fn.do_not_specialize) <= set(src.fn.arg_names), src.name  # Triton ignores a misspelt name
        files = {name.rpartition(".")[2]: path for name, path in metadata_group.items()}
        found = {"name": metadata["name"], "shared": metadata["shared"], "ptx": files["ptx"], "cubin": files["cubin"]}
        print(json.dumps({"capability": capability, "group": group} | found))

    triton.runtime.driver.set_active(Driver(capability))
    triton.knobs.compilation.listener = report
    return Compiler(pdl=capability >= 90, compile_only=True)


def compile_model(launcher, model, options):
    rank = LocalRank(model, torch.device("cpu"), **{"dtype": "bfloat16", "max_num_batched_tokens": 1024} | options)
    body, builder = rank.program("cuda"), rank.metadata_builder
    for tokens, rank_limit in ((1, 16), (64, 16), (64, 32), (64, GENERAL), (1024, 16), (1024, GENERAL)):
        batch = builder.build(Sequences([0], [1], [0], [0], [[0]]), builder.capacity(tokens, tokens > 64))
        batch = dataclasses.replace(batch, rank_limit=rank_limit, launcher=launcher)
        with mock.patch.object(prefix, "uses_cudnn", lambda q, config: config.head_dim == 128):
            (hidden,) = body(batch, batch.tokens)
    (logits,) = rank.program("cuda", "adapted_head")(batch, hidden)
    ArgmaxReduce().run(batch, {"summaries": PartialArgmax(0, 32).run(batch, {"logits": logits})[0][None]})
    settings = torch.empty(len(logits), 4, dtype=torch.float64)
    TopKTopPSample().run(batch, {"logits": logits.float(), "settings": settings})


def launch_gemm(launcher, gemm, tokens):
    """At a size where it takes its real tiling, with the quantisation of its input."""
    batch = types.SimpleNamespace(launcher=launcher, tokens=torch.empty(0), flags=torch.zeros(FLAGS, dtype=torch.int32))
    if isinstance(gemm, Gemm):
        x, weight = (torch.empty(rows, 4096, dtype=torch.bfloat16) for rows in (tokens, 4096))
        gemm.run(batch, {"x": x, "weight": weight})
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
    for capability, route in ((90, "auto"), (86, "dequantize")):
        launcher = compiler_for(capability, "gemms")
        for gemm, sizes in (
            (Fp8Gemm("bfloat16", 1024, route=route), (64, 1024)),
            (QServeGemm("bfloat16", 1024), (1, 32, 64, 256)),
            (Gemm(partials=True), (1, 64, 128)),
        ):
            for tokens in sizes:
                launch_gemm(launcher, gemm, tokens)
    launch_gemm(compiler_for(89, "gemms"), Fp8Gemm("float16", 1024), 1024)  # where `_scaled_mm` cannot serve


if __name__ == "__main__":
    main(*sys.argv[1:])

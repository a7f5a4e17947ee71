"""The interpreter runs no assembly and knows no card, so the kernels are also compiled, in a process without it."""

import dataclasses
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.compile_for_hopper import Hopper
from tp_plugins.batch import FLAGS
from tp_plugins.fp8_gemm import Fp8Gemm
from tp_plugins.gemm import Gemm
from tp_plugins.launcher import Launcher
from tp_plugins.qserve_gemm import QServeGemm
from tp_plugins.quantize import FP8, Quantize

# The instructions that each card's kernels must use, and its shared memory in KiB.
CARDS = {
    90: (["e4m3x2", ".f32.e4m3.e4m3", "dp4a", ".s32.s8.s8"], 227),
    86: ([".f32.bf16.bf16", "dp4a", ".s32.s8.s8"], 99),
}


@pytest.mark.parametrize("capability", CARDS)
def test_the_kernels_compile_for_cards_with_and_without_fp8(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.plugins.test_quantized_kernels_compile", str(capability)]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for instruction in CARDS[capability][0]:
        assert instruction in done.stdout


@dataclasses.dataclass(frozen=True)
class Printing(Launcher):
    shared_kib: int = 0

    def __call__(self, kernel, grid, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=grid, PDL=self.pdl, **constants)
        assert compiled.metadata.shared <= self.shared_kib << 10, compiled.name
        print(compiled.asm["ptx"])


def main(capability):
    driver = Hopper()
    driver.get_current_target = lambda: GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    launcher = Printing(pdl=capability >= 90, compile_only=True, shared_kib=CARDS[capability][1])
    batch = types.SimpleNamespace(launcher=launcher, tokens=torch.empty(0), flags=torch.zeros(FLAGS, dtype=torch.int32))
    fp8 = {"weight": torch.empty(256, 1024, dtype=FP8), "weight_scales": torch.empty(1, 256)}
    w4a8 = {"weight": torch.empty(256, 512, dtype=torch.uint8), "s1_scales": torch.empty(256)}
    w4a8["groups"] = torch.empty(256, 8, dtype=torch.int16)
    route = "auto" if capability >= 89 else "dequantize"
    for rounding, gemm, weights, counts in (
        (Quantize("fp8"), Fp8Gemm("bfloat16", 1024, route=route), fp8, (64, 1024)),
        (Quantize("int8"), QServeGemm("bfloat16", 1024), w4a8, (1, 32, 64, 256)),
    ):
        for tokens in counts:
            rounded = rounding.run(batch, {"x": torch.empty(tokens, 1024, dtype=torch.bfloat16)})
            gemm.run(batch, weights | dict(zip(rounding.roles, rounded, strict=True)))
    for tokens in (1, 64, 128):
        x, weight = (torch.empty(rows, 4096, dtype=torch.bfloat16) for rows in (tokens, 4096))
        Gemm(partials=True).run(batch, {"x": x, "weight": weight})


if __name__ == "__main__":
    main(int(sys.argv[1]))

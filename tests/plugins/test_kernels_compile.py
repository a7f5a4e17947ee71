"""The interpreter runs no assembly and knows no card, so the kernels are also compiled, in a process without it."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import triton

from tests.support.sandbox import run_without_interpreter

pytestmark = pytest.mark.timeout(1800)  # with an empty cache, on a slow machine
SHARED_MEMORY = {90: 227 << 10, 89: 99 << 10, 86: 99 << 10, 120: 99 << 10}
INSTRUCTIONS = {
    90: ["e4m3x2", ".f32.e4m3.e4m3", "dp4a", ".s32.s8.s8", "dp2a", "fma.rn.bf16x2"],
    89: [".f32.e4m3.e4m3"],
    86: [".f32.bf16.bf16", "dp4a", ".s32.s8.s8", "dp2a", "fma.rn.bf16x2"],
}


@pytest.fixture(scope="module")
def variants(zoo):
    # Line information only costs time here.
    done = run_without_interpreter("tests.support.cross_compile", zoo.model("qwen3"), TRITON_DISABLE_LINE_INFO="1")
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_every_kernel_of_a_model_compiles_for_sm_90(variants):
    names = {variant["name"] for variant in variants if variant["group"] == "model"}
    assert {
        "_split_k_gemm",
        "_shrink",
        "_rotate_and_cache",
        "_decode",
        "_prefill",
        "_add_norm",
        "_argmax_reduce",
    } <= names


def test_the_other_families_operators_compile_for_sm_90(variants):
    names = {variant["name"] for variant in variants if variant["group"] == "families"}
    assert {"_rotate_and_cache", "_gate", "_gate_as_tail", "_mean_squares", "_soft_cap"} <= names


def test_the_experts_kernels_compile_for_sm_90(variants):
    names = {variant["name"] for variant in variants if variant["group"] == "experts"}
    assert {"_direct_gemm", "_group", "_grouped_shrink", "_grouped_gemm", "_combine", "_decode"} <= names


def test_the_experts_adapters_are_expanded_without_a_wgmma_which_ptxas_can_get_wrong(variants):
    for ptx in (Path(one["ptx"]).read_text() for one in variants if one["name"] == "_grouped_gemm"):
        assert "wgmma.mma_async" in ptx and "mma.sync.aligned.m16n8k16" in ptx


def test_no_gemm_computes_its_next_weights_while_a_wgmma_still_reads_the_last_from_registers(variants):
    """ptxas before 13.3 may give both the same registers, which corrupts about one tile in thousands."""
    checked = set()
    for one in (one for one in variants if one["name"].endswith("_gemm")):
        ptx = Path(one["ptx"]).read_text()
        if re.search(r"wgmma\.mma_async\S* {[^}]*}, {", ptx):
            checked.add(one["name"])
            assert set(re.findall(r"wgmma\.wait_group\S* (\d+);(?:(?!wgmma\.).)*?\bbra\b", ptx, re.S)) == {"0"}, one
    assert {"_grouped_gemm", "_w4a16_gemm", "_qserve_gemm", "_fp8_gemm"} <= checked


def test_no_mma_is_shallower_than_the_layout_of_its_operands(variants):
    """Four threads hold kWidth inputs each. With fewer inputs than that, Triton 3.6 counts each of them twice."""
    operand = re.compile(r"tt\.dot .*? : tensor<(?:\d+x)*(\d+)x\w+, #ttg.dot_op<{[^}]*kWidth = (\d+)")
    found = {(one["name"], *pair) for one in variants for pair in operand.findall(Path(one["ttgir"]).read_text())}
    assert "_direct_gemm" in {name for name, _, _ in found}
    assert not [(name, depth, width) for name, depth, width in found if int(depth) < 4 * int(width)]


@pytest.mark.parametrize("name", ["_gated_gemm", "_prefill"])
def test_ptxas_does_not_serialise_the_wgmmas_of_prefill(variants, name):
    (cubin,) = (one["cubin"] for one in variants if (one["group"], one["name"]) == ("prefill", name))
    sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, cubin], text=True)
    assert sass.count("WARPGROUP.DEPBAR") < sass.count("HGMMA")


def test_the_batch_invariant_kernels_compile_for_sm_90_with_no_fused_multiply_add(variants):
    ptx = {one["name"]: Path(one["ptx"]).read_text() for one in variants if one["group"] == "invariant"}
    assert ptx.keys() == {"_segmented_attention", "_tiled_gemm"}
    assert "wgmma" in ptx["_tiled_gemm"]
    assert "mul.rn.f32" in ptx["_segmented_attention"] and "fma.rn.f32" not in ptx["_segmented_attention"]


def test_the_all_reduce_compiles_for_sm_90_with_barriers_between_its_writes_its_flags_and_its_reads(variants):
    ptx = {one["name"]: Path(one["ptx"]).read_text() for one in variants if one["group"] == "all_reduce"}
    assert ptx.keys() == {"_all_reduce", "_add_norm"}
    steps = {"st.global.v4": "w", "bar.sync": "|", "st.release.sys": "F", "ld.acquire.sys": "f", "ld.global.cg.v4": "r"}
    for text in ptx.values():
        order = "".join(steps[found] for found in re.findall("|".join(map(re.escape, steps)), text))
        assert order.startswith("w" * 16 + "|Ff|" + "r" * 16)  # a thread has two vectors for each of the 8 ranks


def test_every_variant_has_a_binary_and_fits_its_cards_shared_memory(variants):
    largest = {variant["name"] for variant in variants if variant["group"] == "largest"}
    assert {"_prefill", "_tiled_gemm", "_shrink", "_direct_gemm"} <= largest
    for variant in variants:
        assert Path(variant["cubin"]).stat().st_size, variant
        assert variant["shared"] <= SHARED_MEMORY[variant["capability"]], variant


@pytest.mark.parametrize("capability", INSTRUCTIONS)
def test_the_gemms_use_the_instructions_of_cards_with_and_without_fp8(variants, capability):
    gemms = [variant for variant in variants if (variant["capability"], variant["group"]) == (capability, "gemms")]
    ptx = "".join(Path(variant["ptx"]).read_text() for variant in gemms)
    for instruction in INSTRUCTIONS[capability]:
        assert instruction in ptx

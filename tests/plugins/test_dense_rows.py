"""On a GPU, one kernel dequantises the weights from which DoRA takes its norms."""

import pytest
import torch

from tests.support.kernels import assert_close, model_dtype
from tp_plugins.fp8_gemm import Fp8Gemm
from tp_plugins.fp8_gemm import kernels as fp8_kernels
from tp_plugins.qserve_gemm import QServeGemm
from tp_plugins.qserve_gemm import kernels as qserve_kernels
from tp_plugins.qserve_gemm.packing import pack, pack_groups
from tp_plugins.quantize import GROUP, to_fp8
from tp_plugins.tensors import name_of
from tp_workers.weights.matrices.w4a8 import round_to_nearest

ROWS, DEPTH = 9, 33 * GROUP


def fp8(grouped):
    scales = torch.rand(DEPTH // GROUP if grouped else 1, ROWS) / 1000
    return {"weight": to_fp8(100 * torch.randn(ROWS, DEPTH)), "weight_scales": scales}


def qserve(grouped):
    rows = round_to_nearest(torch.randn(ROWS, DEPTH), grouped)
    zeros = {"groups": pack_groups(rows.steps, rows.floors)} if grouped else {"s1_szeros": rows.zeros}
    return {"weight": pack(rows.codes), "s1_scales": rows.scales} | zeros


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("gemm", "kernels", "make"), [(Fp8Gemm, fp8_kernels, fp8), (QServeGemm, qserve_kernels, qserve)]
)
def test_the_kernel_agrees_with_the_cpu(kernel_device, gemm, kernels, make, grouped):
    on_cpu, dtype = make(grouped), model_dtype(kernel_device)
    inputs = {role: tensor.to(kernel_device) for role, tensor in on_cpu.items()}
    kernels.dense_rows(inputs, 3, dense := torch.empty(5, DEPTH, dtype=dtype, device=kernel_device))
    assert_close(dense.cpu(), gemm("float32", DEPTH).dense_rows(on_cpu, 3, 8), dtype)
    assert_close(gemm(name_of(dtype), 4100, 100).dense_rows(inputs, 3, 8), dense[:, 100:4200], dtype)

import pytest
import torch

from tp_plugins import fp8_gemm


@pytest.mark.parametrize(
    ("capability", "cuda", "types"),
    [
        ((9, 0), "13.0", {torch.bfloat16, torch.float16}),
        ((9, 0), "12.8", {torch.bfloat16}),
        ((8, 9), "13.0", {torch.bfloat16}),
        ((10, 0), "13.0", {torch.bfloat16}),
        ((12, 0), "13.0", {torch.bfloat16}),
    ],
)
def test_scaled_mm_writes_float16_only_where_it_calls_cublas(monkeypatch, capability, cuda, types):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(fp8_gemm, "_scaled_mm_is_cublas", fp8_gemm._scaled_mm_is_cublas.__wrapped__)
    outputs = [torch.empty(1, dtype=dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]
    assert {y.dtype for y in outputs if fp8_gemm._scaled_mm_writes(y)} == types

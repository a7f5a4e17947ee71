"""The GEMM with FP8 weights."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import BaseGemm, Specs, Tensors, TensorSpec
from tp_plugins.errors import ConfigError
from tp_plugins.gemm.tiling import Tiling
from tp_plugins.quantize import FP8
from tp_plugins.quantize.tiling import FEW_TOKENS, fp8_tiling

Route = Literal["auto", "low-latency", "general", "dequantize"]


class Fp8Gemm(BaseGemm, frozen=True):
    """`x` and `act_scales` from `Quantize`, `weight` [N, padded K] and `weight_scales` -> x weight^T in `dtype`.

    `weight_scales` is float32 [groups, N]: one row, or one for each 128 inputs. The real inputs are the `features`
    columns from `offset`. Without `act_scales`, `x` is [tokens, features] in `dtype` and only the weight is quantised.

    The routes: `low-latency` is a split-K kernel; `general` is cuBLAS, or a kernel with large tiles for the shapes,
    types and scales that cuBLAS lacks; `dequantize` widens both operands to `dtype` inside the kernel. `auto` picks
    between the first two by the number of tokens, and takes the third on a card without FP8.
    """

    dtype: str
    features: int
    offset: int = 0
    route: Route = "auto"

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        tokens, width, dtype = inputs["x"].shape[0], inputs["weight"].shape[0], getattr(torch, self.dtype)
        if not (self.partials and self._narrow(tokens)):
            return (TensorSpec((tokens, width), dtype),)
        splits = self._tiling(inputs).splits
        return (TensorSpec((tokens, splits, width), torch.float32 if splits > 1 else dtype),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        x = inputs["x"].float()
        if "act_scales" in inputs:
            x = self._real(x, inputs["act_scales"])
        return ((x @ self._real(inputs["weight"].float(), inputs["weight_scales"].T).T).to(getattr(torch, self.dtype)),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.fp8_gemm.kernels import fp8_gemm

        x, weight, (y,) = inputs["x"], inputs["weight"], outputs
        specs = {role: TensorSpec.of(tensor) for role, tensor in inputs.items()}
        widen = self.route == "dequantize" or x.dtype != FP8 or not self._card_has_fp8(x.device)
        fits_cublas = x.is_cuda and not _grouped(specs) and len(weight) % 16 == 0 and _scaled_mm_writes(y)
        if widen or self._narrow(len(x)) or not fits_cublas:
            fp8_gemm(batch, inputs, y, self._tiling(specs), self.offset, getattr(torch, self.dtype) if widen else None)
        elif not batch.launcher.compile_only:
            scales = inputs["act_scales"], inputs["weight_scales"]
            torch._scaled_mm(x, weight.T, *scales, out_dtype=y.dtype, use_fast_accum=True, out=y)

    def dense_rows(self, inputs: Tensors, start: int, stop: int) -> Tensor:
        weight = inputs["weight"][start:stop]
        if not weight.is_cuda:
            return self._real(weight.float(), inputs["weight_scales"][:, start:stop].T)
        from tp_plugins.fp8_gemm.kernels import dense_rows

        rows = torch.empty_like(weight, dtype=getattr(torch, self.dtype))
        dense_rows(inputs, start, rows)
        return rows[:, self.offset : self.offset + self.features]

    def _real(self, codes: Tensor, scales: Tensor) -> Tensor:
        real = codes.unflatten(1, (scales.shape[1], -1)) * scales[..., None]
        return real.flatten(1)[:, self.offset : self.offset + self.features]

    def _narrow(self, tokens: int) -> bool:
        return self.route == "low-latency" or (self.route != "general" and tokens <= FEW_TOKENS)

    def _tiling(self, inputs: Specs) -> Tiling:
        tokens, (width, depth) = inputs["x"].shape[0], inputs["weight"].shape
        return fp8_tiling(tokens, width, depth, _grouped(inputs), self._narrow(tokens), self.partials)

    def _card_has_fp8(self, device: torch.device) -> bool:
        found = has_fp8(device)
        if not found and self.route != "auto":
            card = torch.cuda.get_device_name(device)
            raise ConfigError(f"the FP8 route {self.route} needs FP8 tensor cores, which {card} lacks; use dequantize")
        return found


def _grouped(inputs: Specs) -> bool:
    return inputs["weight_scales"].shape[0] > 1 or ("act_scales" in inputs and inputs["act_scales"].shape[1] > 1)


def _scaled_mm_writes(y: Tensor) -> bool:
    """Whether `torch._scaled_mm`, with a scale for each row, can write this type.

    It calls cuBLAS only on Hopper, from CUDA 12.9 on. Elsewhere it has CUTLASS kernels, which in torch 2.11 to 2.13
    accept a float16 output and fill it with bfloat16 bits.
    """
    return y.dtype == torch.bfloat16 or (y.dtype == torch.float16 and _scaled_mm_is_cublas(y.device))


@functools.cache
def _scaled_mm_is_cublas(device: torch.device) -> bool:
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return torch.cuda.get_device_capability(device) == (9, 0) and cuda >= (12, 9)


@functools.cache
def has_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)

"""Sharded linear, LoRA and DoRA layers, for networks of your own. docs/toolkit.md describes them.

The names in `__all__` are the public interface. The modules of this package are private and may change.
"""

from tp_runtime.toolkit.adapters import Dora, Lora
from tp_runtime.toolkit.fp8 import Fp8Params
from tp_runtime.toolkit.functions import gemm, silu_mul
from tp_runtime.toolkit.linear import AllReduceParams, ColumnLinear, Linear, RowLinear
from tp_runtime.toolkit.params import LoraParams, LoraRuntimeParams
from tp_runtime.toolkit.pool import LoraWeights
from tp_runtime.toolkit.session import Session
from tp_runtime.toolkit.tracing import Value

__all__ = [
    "AllReduceParams",
    "ColumnLinear",
    "Dora",
    "Fp8Params",
    "Linear",
    "Lora",
    "LoraParams",
    "LoraRuntimeParams",
    "LoraWeights",
    "RowLinear",
    "Session",
    "Value",
    "gemm",
    "silu_mul",
]

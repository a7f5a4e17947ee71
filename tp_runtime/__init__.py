"""Serve one tensor-parallel language model with a LoRA or DoRA adapter for every request.

The names in `__all__` are the public interface. Every other module and name is private and may change.
"""

import importlib
from typing import TYPE_CHECKING

from tp_plugins.errors import (
    AdapterError,
    ConfigError,
    ModelError,
    RankError,
    RequestError,
    TpRuntimeError,
    UnknownAdapterError,
)
from tp_runtime.sampling_params import SamplingParams, StructuredOutputsParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AdapterError",
    "AdapterInfo",
    "AsyncLLM",
    "Completion",
    "ConfigError",
    "ModelError",
    "RankError",
    "RankInfo",
    "RequestError",
    "SamplingParams",
    "StructuredOutputsParams",
    "TpRuntimeError",
    "UnknownAdapterError",
    "make_rollout_func",
]

# These import torch, which takes seconds that `tp-runtime --help` should not wait for.
_LAZY = {
    "LLM": "frontend.llm",
    "AsyncLLM": "frontend.async_llm",
    "AdapterInfo": "outputs",
    "Completion": "outputs",
    "RankInfo": "outputs",
    "make_rollout_func": "frontend.rollouts",
}

if TYPE_CHECKING:
    from tp_runtime.frontend.async_llm import AsyncLLM
    from tp_runtime.frontend.llm import LLM
    from tp_runtime.frontend.rollouts import make_rollout_func
    from tp_runtime.outputs import AdapterInfo, Completion, RankInfo
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})

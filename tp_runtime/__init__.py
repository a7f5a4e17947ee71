"""Serve one tensor-parallel language model with a LoRA or DoRA adapter for every request.

The names in `__all__` are the public interface. Every other module and name is private and may change.
"""

from tp_plugins.errors import (
    AdapterError,
    ConfigError,
    ModelError,
    RankError,
    RequestError,
    TpRuntimeError,
    UnknownAdapterError,
)
from tp_runtime.frontend.async_llm import AsyncLLM
from tp_runtime.frontend.llm import LLM
from tp_runtime.outputs import AdapterInfo, Completion, RankInfo
from tp_runtime.sampling_params import SamplingParams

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
    "TpRuntimeError",
    "UnknownAdapterError",
]

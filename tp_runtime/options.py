"""The options of `LLM` and `AsyncLLM`. The command line makes its flags from them, so this imports no torch."""

from __future__ import annotations

import difflib
import os
from typing import Annotated, Any, Literal

import msgspec

from tp_plugins.errors import ConfigError
from tp_runtime.vllm_options import advice

Count = Annotated[int, msgspec.Meta(ge=1)]
Seconds = Annotated[float, msgspec.Meta(gt=0)]
Fp8Route = Literal["auto", "overlapped", "low-latency", "general", "dequantize"]
ToolCallParser = Literal["hermes", "qwen3_xml", "llama3_json", "mistral", "granite", "olmo3", "gemma4", "openai"]


class SpeculativeConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    method: Literal["suffix"]
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=1, le=31)] = 7


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """docs/api.md describes each."""

    tensor_parallel_size: Count = 1
    data_parallel_size: Count = 1
    launcher: Literal["ray", "mpi"] = "ray"
    all_reduce: Literal["nccl", "peer"] = "nccl"
    quantization: Literal["fp8", "w4a8", "w4a8-g128", "w4a16"] | None = None
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    fp8_route: Fp8Route = "auto"
    w4a8_layout: Literal["omniserve", "deepcompressor"] | None = None
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    engine: Literal["auto", "cuda", "tensorrt", "cpu"] = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    revision: str | None = None
    tokenizer: str | None = None
    hf_overrides: dict[str, Any] | None = None
    generation_config: Literal["auto"] | None = None
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    batch_invariant: bool = False
    speculative_config: SpeculativeConfig | None = None
    tool_call_parser: ToolCallParser | None = None
    share_gpus: bool = False
    max_model_len: Count | None = None
    max_num_seqs: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 256
    max_num_batched_tokens: Annotated[int, msgspec.Meta(ge=1, le=65536)] | None = None
    max_loras: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 32
    max_lora_rank: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 256
    adapter_dir: str | None = None
    adapter_gpu_bytes: Count | None = None
    adapter_host_bytes: Annotated[int, msgspec.Meta(ge=0)] | None = None
    adapter_disk_bytes: Count | None = None
    enable_prefix_caching: bool = True
    gpu_memory_utilization: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.9
    num_gpu_blocks_override: Count | None = None
    placement_group_bundle_indices: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] | None = None
    placement_timeout: Seconds = 60.0
    step_timeout: Seconds = 120.0
    max_restarts: Annotated[int, msgspec.Meta(ge=0)] = 3
    progress: bool = True

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Options:
        fields = {field.name: field for field in msgspec.structs.fields(cls)}
        checked = {}
        for name, value in given.items():
            if name not in fields:
                hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, fields, 1))
                raise ConfigError(advice(name, name) or f"unknown option {name}{hint}")
            try:
                plain = str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value
                plain = os.fspath(plain) if isinstance(plain, os.PathLike) else plain
                checked[name] = msgspec.convert(plain, fields[name].type)
            except msgspec.ValidationError as error:
                raise ConfigError(f"{name}={value!r} is invalid: {_expectation(fields[name].type, error)}") from None
        return cls(**checked)


def _expectation(annotation: Any, error: object) -> str:
    kind = msgspec.inspect.type_info(annotation)
    for member in kind.types if isinstance(kind, msgspec.inspect.UnionType) else (kind,):
        if isinstance(member, msgspec.inspect.LiteralType):
            return f"expected one of {', '.join(map(str, member.values))}"
        if isinstance(member, msgspec.inspect.StructType):
            fields = msgspec.structs.fields(member.cls)
            keys = (f"{field.name} ({_expectation(field.type, 'optional')})" for field in fields)
            return f"{error}; it takes {' and '.join(keys)}"
    return str(error)

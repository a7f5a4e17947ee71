"""What to tell someone who gives one of vLLM's options that we do not have."""

from __future__ import annotations

_NOT_NEEDED = {
    "async_scheduling": "two steps are always in flight",
    "block_size": "a KV block always holds 64 tokens",
    "compilation_config": "kernels and CUDA graphs are chosen at start-up",
    "disable_log_requests": "requests are never logged",
    "disable_log_stats": "statistics go to /metrics, and not to the log",
    "enable_auto_tool_choice": "tool calls are always read, in the format of each adapter's chat template",
    "enable_chunked_prefill": "long prompts are always prefilled in chunks, of max_num_batched_tokens",
    "enable_lora": "adapters are always on",
    "enable_sleep_mode": "sleep() always works, and costs nothing until it is called",
    "enable_tokenizer_info_endpoint": "the server always has /tokenizer_info",
    "enforce_eager": "CUDA graphs are always used on a GPU",
    "fully_sharded_loras": "adapters are always sharded as their layers are",
    "guided_decoding_backend": "structured outputs always use llguidance",
    "language_model_only": "only the text part of a model is ever loaded",
    "limit_mm_per_prompt": "only the text part of a model is ever loaded",
    "lora_dtype": "adapters take the model's dtype",
    "structured_outputs_config": "structured outputs always use llguidance, and start after the reasoning",
    "swap_space": "a preempted request is recomputed",
    "tokenizer_mode": "the tokenizer is always transformers'",
    "trust_remote_code": "a model's own code is never run",
}
_REPLACED = {
    "chat_template": "put chat_template.jinja in the model's or the adapter's folder",
    "disable_custom_all_reduce": "NCCL does every all-reduce, unless you ask for all_reduce='peer'",
    "distributed_executor_backend": "use launcher='ray' or launcher='mpi'",
    "download_dir": "set the variable HF_HUB_CACHE",
    "lora_modules": "give each adapter a name with load_adapter",
    "max_cpu_loras": "limit their memory with adapter_host_bytes",
    "pipeline_parallel_size": "split the model with tensor_parallel_size, which works across machines too",
    "reasoning_parser": "the format comes from each adapter's chat template, and serve takes --split-reasoning",
    "skip_tokenizer_init": "give prompts as token ids, with SamplingParams(detokenize=False)",
    "seed": "give each request its own",
}


def advice(name: str, spelled: str) -> str | None:
    """`spelled` is how the user wrote the option `name`."""
    if name in _NOT_NEEDED:
        return f"vLLM's {spelled} is not needed here, so leave it out: {_NOT_NEEDED[name]}"
    return f"there is no {spelled} here as in vLLM: {_REPLACED[name]}" if name in _REPLACED else None

"""Each field of `Options` as a flag."""

from __future__ import annotations

import inspect
import json
import re
from typing import Annotated, Any

import msgspec
import typer
from typer.core import TyperCommand

from tp_plugins.errors import ConfigError
from tp_runtime.options import Options
from tp_runtime.vllm_options import advice

# A flag's values and default come from `Options`. Where that default is None, the text gives its meaning.
_HELP = {
    "tensor_parallel_size": "The number of ranks that the model is split over.",
    "data_parallel_size": "The number of groups of ranks.",
    "launcher": "What starts the ranks; mpi is for use under mpirun.",
    "all_reduce": "peer sums decode steps over the peer memory of one node's GPUs.",
    "quantization": "Quantise the weights as they load. [default: as they are stored]",
    "kv_cache_dtype": "The type of the KV cache.",
    "fp8_route": "The kernels for FP8 GEMMs.",
    "w4a8_layout": "Who packed a W4A8 checkpoint. [default: inferred]",
    "dtype": "The type of weights and activations; auto is the model's, or float32 on a CPU.",
    "engine": "What runs the model; auto is cuda if there is a GPU.",
    "load_format": "dummy makes random weights from config.json.",
    "revision": "The branch, tag or commit of a model on the hub. [default: main]",
    "tokenizer": "A folder or hub id to take the tokenizer and chat template from. [default: the model's]",
    "hf_overrides": "A JSON object of fields that replace those of config.json. [default: none]",
    "generation_config": "auto takes sampling defaults from the model's generation_config.json. [default: ours]",
    "logprobs_mode": "Report log-probabilities before or after temperature, penalties, masks and cuts.",
    "batch_invariant": "Give a request the same bits whatever shares its batch. [default: off]",
    "speculative_config": 'Speculative decoding, as in {"method": "suffix"}. [default: none]',
    "tool_call_parser": "How every model and adapter writes tool calls. [default: what each one's template shows]",
    "share_gpus": "Let ranks share a GPU. Slow; for tests.",
    "max_model_len": "The most tokens in a prompt and its answer. [default: the model's]",
    "max_num_seqs": "The most requests in a batch.",
    "max_num_batched_tokens": "The most tokens in a step. [default: 8192, or 512 on a CPU]",
    "max_loras": "The most adapters on the ranks at once.",
    "max_lora_rank": "The highest adapter rank.",
    "adapter_dir": "Serve each subfolder as an adapter, loaded on first use.",
    "adapter_gpu_bytes": "A cap on each rank's memory for adapters. [default: shared with the KV cache]",
    "adapter_host_bytes": "Each rank's budget for adapters in host memory. [default: 4 GiB]",
    "adapter_disk_bytes": "The budget for copies of adapters on disk. [default: half of what is free]",
    "enable_prefix_caching": "Reuse the KV cache of repeated prefixes.",
    "gpu_memory_utilization": "The share of each GPU's memory to use.",
    "num_gpu_blocks_override": "The size of the KV cache in blocks of 64 tokens. [default: what fits]",
    "placement_timeout": "Seconds to wait for room in the cluster.",
    "step_timeout": "Seconds without a reply after which ranks count as hung.",
    "max_restarts": "Restarts in a row before requests fail.",
    "progress": "Draw progress bars on a terminal.",
}
PYTHON_ONLY = {"placement_group_bundle_indices"}  # a command is never inside a placement group
_MAX_ENTRY = 75  # characters of a flag and its values, which are never wrapped
_SHORT = {"tensor_parallel_size": ["-tp"], "data_parallel_size": ["-dp"]}
_TYPES = {msgspec.inspect.IntType: int, msgspec.inspect.FloatType: float, msgspec.inspect.BoolType: bool}

_NAMES = [*_HELP, "max_tokens", "temperature", "top_k", "top_p", "seed", "stop", "device"]
# Names without an underscore are also plain words, so they count only where a value or a rule follows or precedes.
_ARGUMENT = re.compile(
    rf"(?<![\w/.'\"=-])(?P<name>{'|'.join(_NAMES)})"
    r"(?:=(?:'(?P<word>[\w.-]+)'|(?P<true>True\b))?|(?P<bare>(?![\w/'\"-]|\.\w)))"
)
_RULE = re.compile(r" (must be|(is|to|set to) (fp8|w4a8))")


class Command(TyperCommand):
    """Explains a flag of vLLM's, for which Typer would suggest one that only looks like it."""

    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        try:
            return super().parse_args(context, arguments)
        except Exception as error:  # Typer does not export the class of an unknown option's
            flag = getattr(error, "option_name", "")
            if message := advice(flag.removeprefix("--").removeprefix("no-").replace("-", "_"), flag):
                raise ConfigError(message) from None
            raise


def option_parameters() -> list[inspect.Parameter]:
    """For Typer. Each defaults to None, which leaves the choice to an engine folder or to `Options`."""
    return [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_annotation(field))
        for field in msgspec.structs.fields(Options)
        if field.name not in PYTHON_ONLY
    ]


def with_flag_names(message: str) -> str:
    """Rewrite `max_loras=2` as `--max-loras 2`, in the first line only: a traceback may follow."""

    def rewrite(match: re.Match[str]) -> str:
        flag = _flag(match["name"])
        if match["bare"] is None:
            return flag if match["true"] else f"{flag} {match['word'] or ''}"
        return flag if "_" in match["name"] or _RULE.match(match.string, match.end()) else match[0]

    first, newline, rest = message.partition("\n")
    return _ARGUMENT.sub(rewrite, first).replace(" load_adapter", " --adapter") + newline + rest


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _annotation(field: msgspec.structs.FieldInfo) -> Any:
    info = msgspec.inspect.type_info(field.type)
    kind = info.types[0] if isinstance(info, msgspec.inspect.UnionType) else info
    flag, text, metavar = _flag(field.name), _HELP[field.name], None
    if isinstance(kind, msgspec.inspect.LiteralType):
        metavar = "|".join(map(str, kind.values))
        if len(flag + metavar) > _MAX_ENTRY:
            text, metavar = text.replace(".", f": {metavar.replace('|', ', ')}.", 1), "NAME"
    elif isinstance(kind, msgspec.inspect.DictType | msgspec.inspect.StructType):
        return Annotated[Any, typer.Option(flag, help=text, metavar="JSON", parser=json.loads, show_default=False)]
    if field.default is True:
        flag, text = f"{flag}/--no-{flag[2:]}", f"{text} [default: on]"
    elif field.default:
        text = f"{text} [default: {field.default}]"
    option = typer.Option(flag, *_SHORT.get(field.name, ()), help=text, metavar=metavar, show_default=False)
    return Annotated[_TYPES.get(type(kind), str) | None, option]

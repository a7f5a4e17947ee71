"""The options that every command which runs a model takes."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tp_plugins.errors import ConfigError

if TYPE_CHECKING:
    from tp_runtime.frontend.llm import LLM


def flag(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Runtime", show_default=False)


@dataclass(frozen=True)
class ModelArguments:
    """Every field after `adapter` is an option of `LLM`, and None leaves its default."""

    model: Annotated[str, typer.Argument(help="A folder or a hub id.", show_default=False)]
    adapter: Annotated[list[str] | None, flag("NAME=PATH of an adapter to load. May be repeated.")] = None
    tensor_parallel_size: Annotated[int | None, flag("The number of ranks.", "--tensor-parallel-size", "-tp")] = None
    data_parallel_size: Annotated[int | None, flag("Groups of ranks.", "--data-parallel-size", "-dp")] = None
    launcher: Annotated[str | None, flag("ray, or mpi under mpirun.")] = None
    quantization: Annotated[str | None, flag("fp8, w4a8 or w4a8-g128.")] = None
    kv_cache_dtype: Annotated[str | None, flag("auto or fp8.")] = None
    fp8_route: Annotated[str | None, flag("auto, overlapped, low-latency, general or dequantize.")] = None
    w4a8_layout: Annotated[str | None, flag("omniserve or deepcompressor: who packed a W4A8 checkpoint.")] = None
    dtype: Annotated[str | None, flag("auto, bfloat16, float16 or float32.")] = None
    engine: Annotated[str | None, flag("auto, cuda, tensorrt or cpu.")] = None
    load_format: Annotated[str | None, flag("dummy makes random weights from config.json.")] = None
    share_gpus: Annotated[bool | None, flag("Let ranks share a GPU. Slow; for tests.", "--share-gpus")] = None
    max_model_len: Annotated[int | None, flag("The most tokens in a prompt and its answer.")] = None
    max_num_seqs: Annotated[int | None, flag("The most requests in a batch.")] = None
    max_num_batched_tokens: Annotated[int | None, flag("The most tokens in a step.")] = None
    max_loras: Annotated[int | None, flag("The most adapters on the ranks at once.")] = None
    max_lora_rank: Annotated[int | None, flag("The highest adapter rank.")] = None
    adapter_dir: Annotated[str | None, flag("Serve each subfolder as an adapter, loaded on first use.")] = None
    adapter_gpu_bytes: Annotated[int | None, flag("Each rank's budget for adapters on its device.")] = None
    adapter_host_bytes: Annotated[int | None, flag("Each rank's budget for adapters in host memory.")] = None
    adapter_disk_bytes: Annotated[int | None, flag("The budget for copies of adapters on disk.")] = None
    enable_prefix_caching: Annotated[
        bool | None,
        flag("Reuse the KV of repeated prefixes.", "--enable-prefix-caching/--no-enable-prefix-caching"),
    ] = None
    gpu_memory_utilization: Annotated[float | None, flag("The share of each GPU's memory to use.")] = None
    placement_timeout: Annotated[float | None, flag("Seconds to wait for room in the cluster.")] = None
    step_timeout: Annotated[float | None, flag("Seconds of silence after which ranks count as hung.")] = None
    max_restarts: Annotated[int | None, flag("Restarts in a row before requests fail.")] = None

    def options(self) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(self)[2:]]
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def adapters(self) -> dict[str, str]:
        adapters: dict[str, str] = {}
        for given in self.adapter or ():
            name, _, path = given.partition("=")
            if not name or not path:
                raise ConfigError(f"--adapter takes NAME=PATH, not {given!r}")
            if name in adapters:
                raise ConfigError(f"--adapter gives the name {name!r} twice")
            adapters[name] = path
        return adapters

    def open(self, **defaults: Any) -> LLM:
        """The model, with its adapters loaded."""
        from tp_runtime.frontend.llm import LLM

        adapters = self.adapters()
        llm = LLM(self.model, **defaults | self.options())
        try:
            for name, path in adapters.items():
                llm.load_adapter(name, path)
        except BaseException:
            llm.close()
            raise
        return llm


def with_model_arguments(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of `ModelArguments` in place of the command's first parameter."""
    shared, own = _parameters(ModelArguments), _parameters(command)[1:]

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        from tp_runtime.executor.launchers import join_mpi_job

        join_mpi_job(given["launcher"])
        command(ModelArguments(**{parameter.name: given.pop(parameter.name) for parameter in shared}), **given)

    wrapper.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
    return wrapper


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    hints = typing.get_type_hints(function, include_extras=True)
    return [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY, annotation=hints[name])
        for name, parameter in inspect.signature(function).parameters.items()
    ]

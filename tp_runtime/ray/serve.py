"""The OpenAI server as a Ray Serve application: an ingress, and replicas that each hold the model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tp_plugins.errors import ConfigError
from tp_runtime.openai.server.settings import DRAIN_TIMEOUT, MAX_QUEUE, Settings, api_key_from
from tp_runtime.options import Count, Options
from tp_runtime.ray.options import parse_options

try:
    from ray import serve

    from tp_runtime.ray.ingress import OpenAiIngress
    from tp_runtime.ray.replica import LLMServer
    from tp_runtime.ray.router import AdapterRouter
except ImportError as error:
    raise ConfigError(f"the application needs Ray Serve: pip install 'tp-runtime[ray-serve]' ({error})") from error

__all__ = ["build_openai_app"]

_REFUSED = {
    "enable_adapter_loading": "it would load on one replica, and not on later ones; put adapters in adapter_dir",
    "api_key": "Ray shows an application's arguments to all who can see the cluster; set TP_RUNTIME_API_KEY",
    "host": "it is one of Serve's http_options",
    "port": "it is one of Serve's http_options",
    "drain_timeout": "set graceful_shutdown_timeout_s in deployment_config",
}
_SHARE = 0.01  # of a GPU, as a rank claims it with `share_gpus`
_INGRESS_REQUESTS = 1 << 15
_ROUTING_STATS_SECONDS = 1.0


class _Arguments(msgspec.Struct, frozen=True):
    """Any other is an option of `LLM`."""

    model: str
    served_model_name: str | Annotated[list[str], msgspec.Meta(min_length=1)] | None = None
    adapters: dict[str, str] = {}
    tenants: str | None = None
    split_reasoning: bool = False
    max_queue: Count = MAX_QUEUE
    deployment_config: dict[str, Any] = {}


def build_openai_app(args: Mapping[str, Any]) -> serve.Application:
    """For `serve.run`, or as the `import_path` of a Serve config. docs/ray.md lists the arguments."""
    for name in _REFUSED.keys() & args.keys():
        raise ConfigError(f"{name} is not available under Ray Serve: {_REFUSED[name]}")
    own = {name: value for name, value in args.items() if name in _Arguments.__struct_fields__}
    given = {name: value for name, value in args.items() if name not in own}
    try:
        arguments = msgspec.convert(_paths_as_text(own), _Arguments)
    except msgspec.ValidationError as error:
        raise ConfigError(f"the application's arguments are invalid: {error}") from None
    options = parse_options(given, "Ray Serve")
    names = arguments.served_model_name
    settings = Settings(
        base_names=[names] if isinstance(names, str) else names or (),
        api_key=api_key_from(None),
        tenants=Path(arguments.tenants) if arguments.tenants is not None else None,
        split_reasoning=arguments.split_reasoning,
        max_queue=arguments.max_queue,
    )
    # They override an engine folder's, or are refused by it, so that the ranks match the bundles.
    given |= {name: getattr(options, name) for name in ("tensor_parallel_size", "data_parallel_size", "share_gpus")}
    given["placement_group_bundle_indices"] = list(range(1, len(_bundles(options))))
    try:
        server = serve.deployment(LLMServer, **_deployment_options(arguments, options))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"deployment_config is invalid: {error}") from None
    ingress = serve.deployment(
        serve.ingress()(OpenAiIngress),
        ray_actor_options={"num_cpus": 0},  # so that it fits on a head that offers none
        max_ongoing_requests=_INGRESS_REQUESTS,
        graceful_shutdown_timeout_s=DRAIN_TIMEOUT,
    )
    return ingress.bind(server.bind(arguments.model, given, arguments.adapters, settings))


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _paths_as_text(inner) for key, inner in value.items()}
    return str(value) if isinstance(value, Path) else value


def _bundles(options: Options) -> list[dict[str, float]]:
    """The replica's own, then one for each rank. GPU nodes may not have started yet, so `auto` asks for GPUs."""
    rank = {"CPU": 1.0} if options.engine == "cpu" else {"GPU": _SHARE if options.share_gpus else 1.0}
    return [{"CPU": 1.0}, *[rank] * (options.tensor_parallel_size * options.data_parallel_size)]


def _deployment_options(arguments: _Arguments, options: Options) -> dict[str, Any]:
    if "placement_group_bundles" in arguments.deployment_config:
        raise ValueError("placement_group_bundles follow from engine and the number of ranks")
    chosen = {
        "placement_group_bundles": _bundles(options),
        "placement_group_strategy": "PACK",
        # Requests must wait in the replica, which divides its queue among tenants. Serve's is first come, first served.
        "max_ongoing_requests": 2 * arguments.max_queue,
        "graceful_shutdown_timeout_s": DRAIN_TIMEOUT,
        "request_router_config": {
            "request_router_class": AdapterRouter,
            "request_routing_stats_period_s": _ROUTING_STATS_SECONDS,
        },
        **arguments.deployment_config,
    }
    scaling = chosen.get("autoscaling_config") or ({} if chosen.get("num_replicas") == "auto" else None)
    if isinstance(scaling, dict):  # Serve's own target is 2 requests
        seats = min(options.max_num_seqs * options.data_parallel_size, arguments.max_queue)
        chosen["autoscaling_config"] = {"target_ongoing_requests": seats / 2, **scaling}
    return chosen

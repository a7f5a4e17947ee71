"""vLLM's routes and metrics through which a trainer controls the server. Only the operator may use them."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator

from fastapi import APIRouter, Depends, Request, Response
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tp_runtime.frontend.async_llm import AsyncLLM
from tp_runtime.frontend.llm_engine import LLMEngine
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.server.responses import json_response
from tp_runtime.openai.server.state import ServingState

TRAINER_PATHS = ("/server_info", "/get_world_size", "/pause", "/resume", "/sleep", "/wake_up", "/is_sleeping")
_POLL_SECONDS = 0.02
# By vLLM's name: the kind, and the field of `EngineCoreStats`.
_METRICS = {
    "kv_cache_usage_perc": (GaugeMetricFamily, "kv_cache_usage"),
    "num_requests_waiting": (GaugeMetricFamily, "num_waiting_requests"),
    "num_requests_running": (GaugeMetricFamily, "num_running_requests"),
    "num_preemptions": (CounterMetricFamily, "num_preemptions"),
}


def trainer_routes(llm: AsyncLLM, serving: ServingState) -> APIRouter:
    router, engine, options = APIRouter(dependencies=[Depends(_operator_only)]), serving.engine, serving.engine.options
    serving.metrics.registry.register(_VllmMetrics(engine))

    @router.get("/server_info")
    async def server_info() -> Response:
        """The part of vLLM's configuration that trainers read."""
        model = {
            "dtype": f"torch.{engine.executor_config.ranks[0].shard.dtype}",
            "max_model_len": engine.max_model_len,
            "logprobs_mode": options.logprobs_mode,
            "return_sampling_mask": False,
        }
        # To a trainer, `data_parallel_size` is the number of engines to load an adapter into. One load reaches all.
        parallel = {"tensor_parallel_size": options.tensor_parallel_size, "data_parallel_size": 1}
        lora = {"max_lora_rank": options.max_lora_rank, "max_loras": options.max_loras}
        config = {"model_config": model, "parallel_config": parallel, "lora_config": lora}
        return json_response({"vllm_config": config})

    @router.get("/get_world_size")
    async def get_world_size() -> Response:
        """The ranks of all groups."""
        return json_response({"world_size": len(llm.ranks())})

    @router.post("/pause")
    async def pause(mode: str = "abort") -> Response:
        """Hold new requests until `/resume`. `mode` is for those under way: `abort`, `wait` for them, or `keep`."""
        if mode not in ("abort", "wait", "keep"):
            raise ApiError(f"mode must be abort, wait or keep, not {mode!r:.80}", param="mode")
        serving.paused = True
        for request in [one for one in serving.requests if not one.is_held]:
            if mode == "abort":
                request.fail(ApiError("the server was paused, with mode=abort", 503, "unavailable"))
            while mode == "wait" and request in serving.requests and not request.has_generated:
                await asyncio.sleep(_POLL_SECONDS)
        return json_response({"status": "paused"})

    @router.post("/resume")
    async def resume() -> Response:
        serving.paused = False
        for request in serving.requests:
            request.resume()
        return json_response({"status": "resumed"})

    @router.post("/sleep")
    async def sleep(level: str = "1") -> Response:
        """Refuse new requests, wait for those under way, and give the GPUs' memory back."""
        if level != "1":
            raise ApiError("level must be 1: the weights always wait in host memory", param="level")
        await llm.sleep()
        return await is_sleeping()

    @router.post("/wake_up")
    async def wake_up() -> Response:
        await llm.wake_up()
        return await is_sleeping()

    @router.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": llm.is_sleeping()})

    return router


async def _operator_only(request: Request) -> None:
    if not request.state.account.is_operator:
        raise ApiError(f"a tenant's key cannot use {request.scope['path']}", 403, "forbidden")


class _VllmMetrics(Collector):
    """From these, TRL decides how many rollouts to keep in flight."""

    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        groups = [core.stats() for core in self._engine.core_client.cores]
        info = GaugeMetricFamily("vllm:cache_config_info", "As in vLLM.", labels=["engine", "kv_cache_size_tokens"])
        for group in range(len(groups)):
            info.add_metric([str(group), str(self._engine.kv_cache_tokens)], 1)
        yield info
        for name, (kind, field) in _METRICS.items():
            family = kind(f"vllm:{name}", "As in vLLM.", labels=["engine"])
            for group, stats in enumerate(groups):
                family.add_metric([str(group)], getattr(stats, field))
            yield family

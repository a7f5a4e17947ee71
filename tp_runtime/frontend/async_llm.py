"""The asyncio interface."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator
from typing import Any, Self

from tp_runtime.core.request import Request
from tp_runtime.frontend.adapter_registry import AdapterSource
from tp_runtime.frontend.collector import OutputCollector
from tp_runtime.frontend.inputs import (
    SCORING,
    Adapters,
    Conversations,
    Params,
    Prompts,
    make_chat_requests,
    make_request,
    make_requests,
)
from tp_runtime.frontend.llm_engine import LLMEngine, Prompt
from tp_runtime.loader.engine_folder import options_for
from tp_runtime.outputs import AdapterInfo, Completion, RankInfo
from tp_runtime.sampling_params import SamplingParams


class AsyncLLM:
    """`LLM` with coroutines. The constructor blocks until the ranks are ready. A cancelled call ends its requests."""

    def __init__(self, model: str | os.PathLike[str], tensor_parallel_size: int | None = None, **options: Any) -> None:
        self._engine = LLMEngine(model, options_for(model, tensor_parallel_size, options), owner=self)

    async def generate(
        self, prompts: Prompts, sampling_params: Params = None, adapters: Adapters = None
    ) -> list[Completion]:
        return await self._run(await asyncio.to_thread(make_requests, self._engine, prompts, sampling_params, adapters))

    async def chat(
        self, messages: Conversations, sampling_params: Params = None, adapters: Adapters = None
    ) -> list[Completion]:
        requests = await asyncio.to_thread(make_chat_requests, self._engine, messages, sampling_params, adapters)
        return await self._run(requests)

    async def score(self, prompts: Prompts, adapters: Adapters = None) -> list[list[float]]:
        return [answer.prompt_logprobs or [] for answer in await self.generate(prompts, SCORING, adapters)]

    async def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, adapter: str | None = None
    ) -> AsyncGenerator[Completion, None]:
        request = await asyncio.to_thread(make_request, self._engine, prompt, sampling_params, adapter)
        with OutputCollector(self._engine, [request], streaming=True, loop=asyncio.get_running_loop()) as collector:
            async for part in collector:
                yield part

    async def load_adapter(
        self, name: str, source: AdapterSource, replace: bool = False, *, config: Any = None, pin: bool | None = None
    ) -> None:
        await asyncio.to_thread(self._engine.adapter_registry.load, name, source, replace, config, pin)

    async def unload_adapter(self, name: str) -> None:
        await asyncio.to_thread(self._engine.adapter_registry.unload, name)

    def adapters(self) -> list[AdapterInfo]:
        return self._engine.adapter_registry.describe()

    def ranks(self) -> list[RankInfo]:
        return self._engine.core_client.ranks()

    async def close(self) -> None:
        await asyncio.to_thread(self._engine.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def _run(self, requests: list[Request]) -> list[Completion]:
        with OutputCollector(self._engine, requests, loop=asyncio.get_running_loop()) as collector:
            async for _ in collector:
                pass
        return collector.completions

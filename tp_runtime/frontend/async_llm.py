"""The asyncio interface."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from tp_runtime.chat.conversation import ToolChoice, Tools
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

_Result = TypeVar("_Result")
_THREADS = 8


class AsyncLLM:
    """`LLM` with coroutines. The constructor blocks until the ranks are ready. A cancelled call ends its requests.

    Prompts and adapters are prepared on threads of its own, so neither waits for the other or for the loop's pool.
    """

    def __init__(self, model: str | os.PathLike[str], tensor_parallel_size: int | None = None, **options: Any) -> None:
        self._engine = LLMEngine(model, options_for(model, tensor_parallel_size, options), owner=self)

    async def generate(
        self, prompts: Prompts, sampling_params: Params = None, adapters: Adapters = None, *,
        add_special_tokens: bool = True,
    ) -> list[Completion]:  # fmt: skip
        requests = await self._call(make_requests, self._engine, prompts, sampling_params, adapters, add_special_tokens)
        return await self._run(requests)

    async def chat(
        self, messages: Conversations, sampling_params: Params = None, adapters: Adapters = None, *,
        tools: Tools | None = None, tool_choice: ToolChoice = "auto", parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None, add_generation_prompt: bool | None = None,
        continue_final_message: bool = False, add_special_tokens: bool = False,
    ) -> list[Completion]:  # fmt: skip
        requests = await self._call(
            make_chat_requests, self._engine, messages, sampling_params, adapters, tools, tool_choice,
            parallel_tool_calls, chat_template_kwargs, add_generation_prompt, continue_final_message,
            add_special_tokens,
        )  # fmt: skip
        return await self._run(requests)

    async def score(self, prompts: Prompts, adapters: Adapters = None) -> list[list[float]]:
        return [answer.prompt_logprobs or [] for answer in await self.generate(prompts, SCORING, adapters)]

    async def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, adapter: str | None = None
    ) -> AsyncGenerator[Completion, None]:
        request = await self._call(make_request, self._engine, prompt, sampling_params, adapter)
        with OutputCollector(self._engine, [request], streaming=True, loop=asyncio.get_running_loop()) as collector:
            async for part in collector:
                yield part

    async def load_adapter(
        self, name: str, source: AdapterSource, replace: bool = False, *, config: Any = None, pin: bool | None = None,
        revision: str | None = None,
    ) -> None:  # fmt: skip
        load = self._engine.adapter_registry.load
        await asyncio.wrap_future(self._adapter_threads.submit(load, name, source, replace, config, pin, revision))

    async def unload_adapter(self, name: str) -> None:
        for seconds in await self._call(self._engine.adapter_registry.begin_unload, name):
            await asyncio.sleep(seconds)

    def adapters(self) -> list[AdapterInfo]:
        """It reads those of `adapter_dir` that it has not met. If there are many, call it in `asyncio.to_thread`."""
        return self._engine.adapter_registry.describe()

    def get_tokenizer(self, adapter: str | None = None) -> Any:
        return self._engine.copy_tokenizer(adapter)

    def ranks(self) -> list[RankInfo]:
        return self._engine.core_client.ranks()

    async def sleep(self) -> None:
        await asyncio.wrap_future(self._adapter_threads.submit(self._engine.sleep))

    async def wake_up(self) -> None:
        await asyncio.wrap_future(self._adapter_threads.submit(self._engine.wake_up))

    def is_sleeping(self) -> bool:
        return self._engine.core_client.sleeping

    async def close(self) -> None:
        await asyncio.to_thread(self._engine.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def _run(self, requests: list[Request]) -> list[Completion]:
        """Forking, adding and gathering take long for a large call, so they too leave the loop."""
        collector = await self._call(OutputCollector, self._engine, requests, False, asyncio.get_running_loop())
        with contextlib.ExitStack() as stack:
            stack.push(collector)  # first, since a call that is cancelled while they are added must abort them too
            await self._call(collector.__enter__)
            async for _ in collector:
                pass
        return await self._call(lambda: collector.completions)

    async def _call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        return await asyncio.wrap_future(self._prompt_threads.submit(function, *arguments))

    @functools.cached_property
    def _prompt_threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_THREADS, "AsyncLLM prompts")

    @functools.cached_property
    def _adapter_threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_THREADS, "AsyncLLM adapters")

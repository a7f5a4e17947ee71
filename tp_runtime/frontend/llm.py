"""The blocking interface."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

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
from tp_runtime.logger import progress_bar
from tp_runtime.outputs import AdapterInfo, Completion, RankInfo
from tp_runtime.sampling_params import SamplingParams


class LLM:
    """A model split over ranks. Calls from several threads share its batches.

    `model` is a folder, a hub id or an engine folder, and docs/api.md lists the options. The ranks end at `close`, or
    when nothing refers to the `LLM` or to one of its streams.
    """

    def __init__(self, model: str | os.PathLike[str], tensor_parallel_size: int | None = None, **options: Any) -> None:
        self._engine = LLMEngine(model, options_for(model, tensor_parallel_size, options), owner=self)

    def generate(
        self, prompts: Prompts, sampling_params: Params = None, adapters: Adapters = None, *,
        add_special_tokens: bool = True,
    ) -> list[Completion]:  # fmt: skip
        """An answer for each prompt, in order. Parameters and adapters are one for all, or one for each prompt."""
        return self._run(make_requests(self._engine, prompts, sampling_params, adapters, add_special_tokens))

    def chat(
        self, messages: Conversations, sampling_params: Params = None, adapters: Adapters = None, *,
        tools: Tools | None = None, tool_choice: ToolChoice = "auto", parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None, add_generation_prompt: bool | None = None,
        continue_final_message: bool = False, add_special_tokens: bool = False,
    ) -> list[Completion]:  # fmt: skip
        """The assistant's next turn in one conversation, or in each of several. docs/tools.md describes tools."""
        requests = make_chat_requests(
            self._engine, messages, sampling_params, adapters, tools, tool_choice, parallel_tool_calls,
            chat_template_kwargs, add_generation_prompt, continue_final_message, add_special_tokens,
        )  # fmt: skip
        return self._run(requests)

    def score(self, prompts: Prompts, adapters: Adapters = None) -> list[list[float]]:
        """For each prompt, the log-probability of every token after the first."""
        return [answer.prompt_logprobs or [] for answer in self.generate(prompts, SCORING, adapters)]

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, adapter: str | None = None
    ) -> Iterator[Completion]:
        """One answer, a token at a time. Closing the iterator cancels the request."""
        return self._stream(make_request(self._engine, prompt, sampling_params, adapter))

    def load_adapter(
        self, name: str, source: AdapterSource, replace: bool = False, *, config: Any = None, pin: bool | None = None,
        revision: str | None = None,
    ) -> None:  # fmt: skip
        """Check an adapter and give it a name. It is a folder, a hub id, or PEFT's tensors with their `config`.

        With `replace`, running requests finish on the old weights. `pin` keeps it in the GPU pool; by default a
        replacement is pinned if the old one was. `revision` is the branch, tag or commit of a hub id.
        """
        self._engine.adapter_registry.load(name, source, replace, config, pin, revision)

    def unload_adapter(self, name: str) -> None:
        """Refuse new requests for the adapter, and wait for those under way."""
        self._engine.adapter_registry.unload(name)

    def adapters(self) -> list[AdapterInfo]:
        return self._engine.adapter_registry.describe()

    def get_tokenizer(self, adapter: str | None = None) -> Any:
        """A copy of the transformers tokenizer that the model or an adapter uses, with its chat template."""
        return self._engine.copy_tokenizer(adapter)

    def ranks(self) -> list[RankInfo]:
        return self._engine.core_client.ranks()

    def sleep(self) -> None:
        """Refuse new requests, wait for those under way, and give the GPUs' memory back. Adapters can still change."""
        self._engine.sleep()

    def wake_up(self) -> None:
        """Take the memory again. If there is no room, this raises, and may be called again."""
        self._engine.wake_up()

    def is_sleeping(self) -> bool:
        return self._engine.core_client.sleeping

    def close(self) -> None:
        """End the ranks. Requests that are still running fail."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _run(self, requests: list[Request]) -> list[Completion]:
        with (
            OutputCollector(self._engine, requests) as collector,
            progress_bar("Generating", len(collector), self._engine.options.progress) as advance,
        ):
            for _ in collector:
                advance(1)
        return collector.completions

    def _stream(self, request: Request) -> Iterator[Completion]:
        with OutputCollector(self._engine, [request], streaming=True) as collector:
            yield from collector

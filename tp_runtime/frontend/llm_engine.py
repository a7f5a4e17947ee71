"""What `LLM` and `AsyncLLM` share: starting and closing, and checking requests."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

from tp_plugins.batch import BLOCK_SIZE
from tp_plugins.cache import blocks_per_entry
from tp_plugins.errors import ConfigError, RequestError
from tp_runtime.adapters.folders import AdapterDir
from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.chat.conversation import ChatOptions
from tp_runtime.chat.detection import OwnPatterns
from tp_runtime.chat.prompt import ChatPrompt
from tp_runtime.core.client import EngineCoreClient
from tp_runtime.core.request import EngineCoreOutput, Request
from tp_runtime.core.tenant import Tenant
from tp_runtime.executor.launchers import with_mpi_size
from tp_runtime.executor.lifetime import close_with
from tp_runtime.frontend.adapter_registry import AdapterRegistry
from tp_runtime.frontend.generation_config import sampling_defaults
from tp_runtime.frontend.output_processor import OutputProcessor
from tp_runtime.frontend.prompt_length import check_length
from tp_runtime.grammar import compile_grammar, preload
from tp_runtime.loader.engine_folder import open_model, with_plans
from tp_runtime.loader.executor_config import describe_shards, make_executor_config
from tp_runtime.logger import log
from tp_runtime.options import Options
from tp_runtime.outputs import Completion
from tp_runtime.sampling_params import SamplingParams
from tp_runtime.tokenizer import Conversation, Tokenizer
from tp_runtime.tokenizer.sandbox import trusting
from tp_workers.processes import Janitor

Prompt = str | Sequence[int]
Deliver = Callable[[int, Completion | Exception], None]


class LLMEngine:
    def __init__(self, model: str | os.PathLike[str], options: Options, owner: object) -> None:
        """It closes when `owner` is collected. Finished requests may refer to the engine, so it cannot own itself."""
        self.options = options = with_mpi_size(options)
        self.checkpoint, prebuilt = open_model(model, options)
        describe_shards(self.checkpoint, options, "cpu")  # finds a bad checkpoint before anything starts
        AdapterDir(options.adapter_dir)  # likewise
        self.tokenizer = Tokenizer(self.checkpoint.tokenizer_folder)
        preload(self.tokenizer)
        self._eos_ids = frozenset(self.checkpoint.config.eos_token_id) or frozenset(self.tokenizer.eos_ids)
        self.sampling_defaults = sampling_defaults(self.checkpoint.folder) if options.generation_config else {}
        with contextlib.ExitStack() as stack:
            for template in self.templates_for(None):
                stack.enter_context(trusting(template))
            folder = stack.enter_context(contextlib.closing(Janitor())).folder
            self.core_client = EngineCoreClient(
                options,
                lambda device: with_plans(make_executor_config(self.checkpoint, options, device), prebuilt),
                folder,
            )
            stack.callback(self.core_client.close)
            self.executor_config = self.core_client.executor_config
            self.adapter_registry = AdapterRegistry(self.checkpoint, self.tokenizer, options, self.core_client, folder)
            stack.callback(self.adapter_registry.close)
            self.close = close_with(owner, stack.pop_all())
        pools = [core.executor.pool for core in self.core_client.cores]
        self.max_model_len = min(pool.max_model_len for pool in pools)
        if self.max_model_len < self.executor_config.max_model_len:
            log.warning("Memory allows requests of at most %d tokens", self.max_model_len)
        per_entry = max(1, blocks_per_entry(self.executor_config.limits.groups))
        self.kv_cache_tokens = min(pool.num_kv_blocks for pool in pools) // per_entry * BLOCK_SIZE
        log.info(
            "Ready: %d ranks on the %s engine in %s, with a KV cache of %d tokens",
            len(self.executor_config.ranks), self.executor_config.engine, self.executor_config.ranks[0].shard.dtype,
            self.kv_cache_tokens,
        )  # fmt: skip

    def resolve_adapter(self, name: str | None) -> AdapterVersion | None:
        """The version that has the name now. Resolve once for a whole call, so that a replacement cannot split it."""
        return None if name is None else self.adapter_registry.get(name)

    def tokenizer_for(self, version: AdapterVersion | None) -> Tokenizer:
        """The tokenizer that the adapter was saved with, or else the model's."""
        return (version and version.tokenizer) or self.tokenizer

    def templates_for(self, version: AdapterVersion | None) -> tuple[str | None, str | None]:
        """The chat template, and the one for chats with tools if there is another."""
        owner = version if version and version.chat_template else self.tokenizer
        return owner.chat_template, (version and version.tool_template) or owner.tool_template

    def copy_tokenizer(self, adapter: str | None) -> Any:
        version = self.resolve_adapter(adapter)
        return self.tokenizer_for(version).copy(*self.templates_for(version))

    def render_chat(self, conversation: Conversation, version: AdapterVersion | None, chat: ChatOptions) -> ChatPrompt:
        tokenizer, (default, for_tools) = self.tokenizer_for(version), self.templates_for(version)
        tokenizer.require("chat")
        if not (template := (chat.tools.offered and for_tools) or default):
            raise RequestError(f"{self.checkpoint.tokenizer_folder} has no chat template")
        patterns: OwnPatterns = "unlimited"
        if tokenizer.response_template != self.tokenizer.response_template:
            patterns = "timed" if chat.adapter_patterns else "unused"
        return ChatPrompt(tokenizer, template, conversation, chat, self.options.tool_call_parser, patterns)

    def chat_prompt(self, conversation: Conversation, version: AdapterVersion | None) -> list[int]:
        text = self.render_chat(conversation, version, ChatOptions()).text
        return self.encode(self.tokenizer_for(version), text, special=False)

    def make_chat_request(
        self, conversation: Conversation, params: SamplingParams, version: AdapterVersion | None, chat: ChatOptions,
        parse: bool = True, tenant: Tenant | None = None, cache_salt: str | None = None,
    ) -> Request:  # fmt: skip
        """With `parse`, its completions have `content`, `reasoning` and `tool_calls`."""
        _check_params(params)
        prompt = self.render_chat(conversation, version, chat)
        params = prompt.sampling_params(params)
        request = self.make_request(prompt.text, params, version, chat.add_special_tokens, tenant, cache_salt)
        request.make_parser = prompt.parser_factory(request.params) if parse and params.detokenize else None
        return request

    def make_request(
        self, prompt: Prompt, params: SamplingParams, version: AdapterVersion | None, add_special_tokens: bool = True,
        tenant: Tenant | None = None, cache_salt: str | None = None,
    ) -> Request:  # fmt: skip
        """A checked request, for `add_requests`."""
        _check_params(params)
        tokenizer = self.tokenizer_for(version)
        size = version.description.vocabulary if version else self.checkpoint.config.vocab_size
        ids = self.encode(tokenizer, prompt, add_special_tokens) if isinstance(prompt, str) else _integers(prompt)
        if not ids:
            raise RequestError("the prompt is empty")
        if len(ids) + (params.max_tokens != 0) > self.max_model_len:
            raise RequestError(f"the prompt has {len(ids)} tokens, which leaves no room within {self._limit}")
        _check_ids("the prompt", ids, size)
        _check_ids("logit_bias", list(params.logit_bias or ()), size)
        _check_ids("stop_token_ids", params.stop_token_ids or (), size)
        if params.stop:
            tokenizer.require("stop strings")
        limit = self.max_model_len if params.max_tokens is None else len(ids) + int(params.max_tokens)
        eos_ids = self._eos_ids.union(version.eos_ids if version else ())
        stop_ids = frozenset(params.stop_token_ids or ()) | (frozenset() if params.ignore_eos else eos_ids)
        request = Request(ids, params, version, min(limit, self.max_model_len), stop_ids, tenant, cache_salt)
        if params.structured_outputs:
            request.grammar = compile_grammar(
                params.structured_outputs, tokenizer, stop_ids | eos_ids, params.n, tenant.name if tenant else None,
                cache_salt,
            )  # fmt: skip
            request.stop_token_ids = request.grammar.eos_ids  # a complete answer ends even under `ignore_eos`
        return request

    def add_requests(self, requests: Sequence[Request], deliver: Deliver, streaming: bool = False) -> None:
        """`deliver` is given each output with its request's index, usually on the output thread. It must not block."""
        for index, request in enumerate(requests):
            tokenizer, deliver_own = self.tokenizer_for(request.adapter), functools.partial(deliver, index)
            request.on_output = OutputProcessor(request, tokenizer, streaming, deliver_own, self.abort_requests)
            if not request.num_new_tokens:  # a prompt of one token has no log-probabilities to compute
                request.finish()
                request.on_output(EngineCoreOutput(request, finish_reason="length"))
        self.core_client.add_requests([request for request in requests if not request.is_finished])

    def abort_requests(self, requests: Sequence[Request]) -> None:
        if unfinished := [request for request in requests if not request.is_finished]:
            self.core_client.abort_requests(unfinished)

    def sleep(self) -> None:
        if self.executor_config.engine == "tensorrt":
            raise ConfigError(
                "engine='tensorrt' cannot sleep, since its plans hold their own memory; use engine='cuda'"
            )
        with self.adapter_registry.pinning:
            self.core_client.sleep()

    def wake_up(self) -> None:
        with self.adapter_registry.pinning:
            if self.core_client.sleeping:
                self.core_client.wake_up()
                self.adapter_registry.restore_pins()

    @property
    def _limit(self) -> str:
        return f"max_model_len={self.max_model_len}"

    def encode(self, tokenizer: Tokenizer, text: str, special: bool = True) -> list[int]:
        check_length(tokenizer, text, self.max_model_len)
        return tokenizer.encode(text, special) if text else []


def _check_params(params: Any) -> None:
    if not isinstance(params, SamplingParams):
        raise RequestError(f"expected SamplingParams, not {type(params).__name__}")


def _check_ids(what: str, ids: Sequence[int], size: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < size:
        wrong = next(token for token in ids if not 0 <= token < size)
        raise RequestError(f"{what} has the token id {wrong}, which is out of range: ids go from 0 to {size - 1}")


def _integers(prompt: Any) -> list[int]:
    try:
        if not isinstance(prompt, bytes | dict | set):
            return list(map(operator.index, prompt))
    except TypeError:
        pass
    raise RequestError(f"a prompt is a string or a list of token ids, not {prompt!r:.80}")

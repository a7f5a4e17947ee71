"""The actor of the Ray Data stage. The driver imports it, so torch is imported only where it runs."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

import pyarrow as pa

import tp_runtime
from tp_plugins.errors import TpRuntimeError
from tp_runtime.ray.rows import Row, check_columns, read_rows, with_answers
from tp_runtime.sampling_params import SamplingParams

if TYPE_CHECKING:
    from tp_runtime.core.request import Request
    from tp_runtime.outputs import Completion


class Stage:
    """Ray Data awaits several calls at once, and all their rows share the engine's queue."""

    def __init__(
        self, model: str, params: SamplingParams | None, adapters: dict[str, Any], options: dict[str, Any]
    ) -> None:
        self._llm = tp_runtime.AsyncLLM(model, **{"progress": False, **options})
        self._engine = self._llm._engine
        self._params = params or SamplingParams(**self._engine.sampling_defaults)
        for name, source in adapters.items():
            self._engine.adapter_registry.load(name, source, replace=True)  # it may be in `adapter_dir` too

    async def __call__(self, batch: pa.Table) -> pa.Table:
        check_columns(batch)
        return with_answers(batch, await asyncio.gather(*map(self._answer, read_rows(batch))))

    async def _answer(self, cells: dict[str, Any]) -> Completion | TpRuntimeError:
        try:
            (completion,) = await self._llm._run([await self._llm._call(self._make_request, cells)])
        except TpRuntimeError as error:
            if self._engine.core_client.failed.done():  # no row is to blame, and none could be answered
                raise
            return error
        return completion

    def _make_request(self, cells: dict[str, Any]) -> Request:
        from tp_runtime.chat.conversation import ChatOptions, ToolUse

        row, engine = Row.parse(cells), self._engine
        params, version = row.params(self._params), engine.resolve_adapter(row.adapter)
        if row.messages is None:
            request = engine.make_request(row.prompt, params, version)
        else:
            chat = ChatOptions(ToolUse.of(row.tools, row.tool_choice, True), row.chat_template_kwargs)
            request = engine.make_chat_request(row.messages, params, version, chat)
        request.offline = True  # or each adapter would be a tenant, and preempt the others
        return request

"""vLLM's routes that load and unload adapters."""

from __future__ import annotations

import asyncio
import os
from pathlib import Path
from typing import Annotated

from msgspec import Meta
from starlette.responses import PlainTextResponse, Response

from tp_runtime.frontend.async_llm import AsyncLLM
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.parsing import Body
from tp_runtime.openai.server.settings import Settings

Name = Annotated[str, Meta(min_length=1, max_length=255)]


class LoadBody(Body, kw_only=True):
    lora_name: Name
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False


class UnloadBody(Body, kw_only=True):
    lora_name: Name

    ignored = frozenset({"lora_int_id"})


class AdapterRoutes:
    def __init__(self, llm: AsyncLLM, settings: Settings, root: Path) -> None:
        self._llm, self._base, self._root = llm, settings.base_names, root.expanduser().resolve()

    async def load(self, body: LoadBody) -> Response:
        """Give a name to an adapter in the adapter folder."""
        if body.lora_name in self._base:
            raise ApiError(f"{body.lora_name!r} names the base model", param="lora_name")
        folder = await asyncio.to_thread(self._confined, body.lora_path)
        own_name = folder == self._root / body.lora_name  # served already, though a vLLM client cannot know that
        await self._llm.load_adapter(body.lora_name, folder, replace=body.load_inplace or own_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload(self, body: UnloadBody) -> Response:
        """Take an adapter's name away. The reply comes when the requests that use it have finished."""
        await self._llm.unload_adapter(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    def _confined(self, given: str) -> Path:
        """One message serves for a path that is outside and one that is missing, so it tells nothing of other files."""
        try:
            folder = Path(os.path.realpath(self._root / given))
            if self._inside(folder) and all(map(self._inside, folder.iterdir())):
                return folder
        except (OSError, ValueError):
            pass
        message = "lora_path must be a folder inside the server's --adapter-dir, with no link that leads out of it"
        raise ApiError(message, code="invalid_adapter", param="lora_path")

    def _inside(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._root)

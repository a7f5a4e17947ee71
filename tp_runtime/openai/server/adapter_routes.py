"""vLLM's routes that load and unload adapters."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import Annotated

from msgspec import Meta
from starlette.responses import PlainTextResponse, Response

from tp_runtime.adapters.snapshot import NESTED_FILES
from tp_runtime.frontend.adapter_registry import unknown_adapter
from tp_runtime.frontend.async_llm import AsyncLLM
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.parsing import Body
from tp_runtime.openai.server.accounts import Account
from tp_runtime.openai.server.shares import Claim, Shares
from tp_runtime.openai.server.state import ServingState
from tp_runtime.openai.server.threads import TenantThreads

Name = Annotated[str, Meta(min_length=1, max_length=255)]
_MAX_UNLOADS = 256  # that wait for their requests


class LoadBody(Body, kw_only=True):
    lora_name: Name
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False


class UnloadBody(Body, kw_only=True):
    lora_name: Name

    ignored = frozenset({"lora_int_id"})


class AdapterRoutes:
    """A tenant's patterns cover both the names that it gives and the subfolders that it loads from."""

    def __init__(self, llm: AsyncLLM, serving: ServingState, root: Path) -> None:
        self._llm, self._serving, self._root = llm, serving, root.expanduser().resolve()
        self._threads = TenantThreads("adapters", each=2)
        self._unloads = Shares(_MAX_UNLOADS, "too many unloads are waiting")

    async def load(self, account: Account, body: LoadBody) -> Response:
        """Give a name to an adapter in the adapter folder."""
        if body.lora_name in self._serving.models(account).base:
            raise ApiError(f"{body.lora_name!r} names the base model", param="lora_name")
        self._check_name(account, body.lora_name)
        await self._threads.run(self._serving.tenant(account, body.lora_name), self._load, account, body)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload(self, account: Account, body: UnloadBody) -> Response:
        """Take an adapter's name away. The reply comes when the requests that use it have finished."""
        self._check_name(account, body.lora_name)
        with Claim(self._unloads, self._serving.tenant(account, body.lora_name)).take(1):
            await self._llm.unload_adapter(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    def _check_name(self, account: Account, name: str) -> None:
        if not account.may_use(name):
            raise unknown_adapter(name)
        if self._serving.accounts.is_shared(name, account):
            message = f"the name {name!r} is not this key's alone, so only the operator may load or unload it"
            raise ApiError(message, 403, "forbidden", "lora_name")

    def _load(self, account: Account, body: LoadBody) -> None:
        folder = self._confined(account, body.lora_path)
        own_name = folder == self._root / body.lora_name  # served already, though a vLLM client cannot know that
        self._serving.engine.adapter_registry.load(body.lora_name, folder, replace=body.load_inplace or own_name)

    def _confined(self, account: Account, given: str) -> Path:
        """One message serves for a path that is outside, another tenant's or missing, so it tells nothing of files."""
        with contextlib.suppress(OSError, ValueError):
            folder = Path(os.path.realpath(self._root / given))
            inside = functools.partial(self._inside, account)
            detour = ".." in Path(given).parts and not account.is_operator  # it would show which names are links
            nested = (folder / name for name in NESTED_FILES)
            if not detour and inside(folder) and all(map(inside, [*folder.iterdir(), *nested])):
                return folder
        message = "lora_path must be a folder inside the server's --adapter-dir, with no link that leads out of it"
        if account.models:
            message += ", and in a subfolder whose name this key may use"
        raise ApiError(message, code="invalid_adapter", param="lora_path")

    def _inside(self, account: Account, path: Path) -> bool:
        """Raises ValueError for a path outside the root."""
        parts = Path(os.path.realpath(path)).relative_to(self._root).parts
        return account.may_use(parts[0]) if parts else not account.models

"""The models as one key sees them."""

from __future__ import annotations

from tp_runtime.frontend.adapter_registry import unknown_adapter
from tp_runtime.frontend.llm_engine import LLMEngine
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.models import Models
from tp_runtime.openai.server.accounts import Account
from tp_runtime.openai.server.settings import Settings


class VisibleModels(Models):
    """A name that the key may not use fails where and how an unknown one does, and before any file is looked for."""

    def __init__(self, engine: LLMEngine, settings: Settings, account: Account) -> None:
        super().__init__(engine, list(filter(account.may_use, settings.base_names)), settings.split_reasoning)
        self._account, self.adapter_patterns = account, not settings.tenants
        self.tenant = account.tenant if settings.tenants else None

    def names(self) -> list[str]:
        return list(filter(self._account.may_use, super().names()))

    def adapter(self, model: str) -> str | None:
        if not (self._account.may_use(model) if model else self.base):
            raise unknown_adapter(model)
        return super().adapter(model)

    def not_found(self, model: str) -> ApiError:
        if self.base:
            return super().not_found(model)
        return ApiError(f"the model {model!r:.80} does not exist", 404, "model_not_found", "model")

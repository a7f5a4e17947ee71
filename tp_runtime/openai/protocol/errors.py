"""Errors in OpenAI's shape."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from tp_plugins.errors import AdapterError, RequestError, TpRuntimeError, UnknownAdapterError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(TpRuntimeError):
    """`param` is the field at fault."""

    def __init__(self, message: str, status: int = 400, code: str = "invalid_request", param: str | None = None):
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, UnknownAdapterError):
            return cls(str(error), 404, "model_not_found", "model")
        if isinstance(error, AdapterError):
            return cls(str(error), 400, "invalid_adapter")
        if isinstance(error, RequestError):
            return cls(str(error))
        return cls(str(error), 503, "unavailable")

    @property
    def message(self) -> str:
        return str(self).encode(errors="backslashreplace").decode()  # a path in it may not be Unicode

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


@contextlib.contextmanager
def naming_field(param: str | None = None) -> Iterator[None]:
    """For checks whose errors begin with the field at fault, or that are all about `param`."""
    try:
        yield
    except RequestError as error:
        message = f"{param}: {error}" if param else str(error)
        raise ApiError(message, param=re.split("[ :=]", message)[0]) from None

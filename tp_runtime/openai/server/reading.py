"""Reads and parses a request's body, within limits on its size, its time and what parsing it costs."""

from __future__ import annotations

import asyncio
import json

import numpy as np
from starlette.requests import Request

from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.parsing import MAX_BODY_BYTES, Body, parse_object
from tp_runtime.openai.server import connections
from tp_runtime.openai.server.state import ServingState

_SMALL_BODY = 64 << 10  # larger ones are parsed on another thread, so that streams keep flowing
_MAX_CONTAINERS = 1 << 18  # the parser keeps the GIL, and 8 MiB of `[],` would take it seconds


async def read_body(serving: ServingState, request: Request, kind: type[Body]) -> Body:
    def parse() -> Body:
        _check_containers(data)
        return kind.parse(parse_object(data))

    data = await _read(request)
    return parse() if len(data) < _SMALL_BODY else await serving.parsers.run(request.state.account.tenant, parse)


async def _read(request: Request) -> bytes:
    too_large = ApiError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", 413, "too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(connections.STALL_SECONDS):
            async for piece in request.stream():
                request.state.memory.take(len(piece))
                data += piece
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {connections.STALL_SECONDS} s", 408, "timeout") from None
    return bytes(data)


def _check_containers(data: bytes) -> None:
    """Brackets inside strings do not count: a prompt may be full of them."""
    if data.count(b"[") + data.count(b"{") <= _MAX_CONTAINERS:
        return
    utf8 = data.decode(json.detect_encoding(data), "replace").encode(errors="replace")
    plain = np.frombuffer(utf8.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside = plain[~np.logical_xor.accumulate(plain == ord('"'))]
    if np.count_nonzero((outside == ord("[")) | (outside == ord("{"))) > _MAX_CONTAINERS:
        raise ApiError(
            f"the JSON has more than {_MAX_CONTAINERS} arrays and objects, nested or not", code="invalid_json"
        )

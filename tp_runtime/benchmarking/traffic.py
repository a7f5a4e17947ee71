"""Drives a running server with streamed completions.

General HTTP clients spend more on an event than the server does, so this one reads the stream itself and decodes only
the last event, which holds the usage.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import msgspec
import numpy as np

from tp_plugins.errors import ConfigError, TpRuntimeError
from tp_runtime.benchmarking.workloads import Workload, percentiles
from tp_runtime.logger import log

_IDS = 256  # prompts use the ids below this, since a server does not tell the size of its vocabulary
_TIMEOUT = 3600.0  # seconds for one request


@dataclass
class _Trace:
    due: float
    events: list[float] = field(default_factory=list)  # when each came
    tokens: int = 0
    error: str = ""


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            self._url = urlsplit(url if "://" in url else f"http://{url}")
            self._port = self._url.port or {"http": 80, "https": 443}[self._url.scheme]
        except (ValueError, KeyError):
            raise ConfigError(f"--url takes an address like http://127.0.0.1:8000, not {url!r}") from None
        self._prefix = self._url.path.rstrip("/").removesuffix("/v1")
        self._headers = f"Host: {self._url.netloc}\r\nConnection: close\r\nContent-Type: application/json\r\n"
        self._headers += f"Authorization: Bearer {api_key}\r\n" if api_key else ""

    async def models(self) -> tuple[str, list[str]]:
        """The base model's name and the adapters'."""
        data = b"".join([piece async for piece in self._exchange("GET", "/v1/models", b"")])
        try:
            cards = msgspec.json.decode(data)["data"]
            return cards[0]["id"], [card["id"] for card in cards if card.get("parent")]
        except (msgspec.DecodeError, LookupError, TypeError):
            raise TpRuntimeError(f"{self._url.geturl()} did not list its models: {data[:200]!r}") from None

    async def measure(self, workload: Workload, models: Sequence[str], rate: float, repeats: int) -> dict[str, Any]:
        """The median throughput of `repeats` runs on fresh prompts after a warm-up, and the latencies of them all."""
        await self._run(workload.warm_up(models), models, math.inf, 0)
        runs = [await self._run(workload, models, rate, run) for run in range(1, 1 + repeats)]
        answered = [trace for traces, _ in runs for trace in traces]
        return {
            "tokens_per_second": round(statistics.median(sum(t.tokens for t in run) / took for run, took in runs), 1),
            "requests_per_second": round(statistics.median(len(run) / took for run, took in runs), 2),
            "failed": repeats * workload.requests - len(answered),
            "first_token_ms": percentiles([trace.events[0] - trace.due for trace in answered]),
            "between_events_ms": percentiles(np.concatenate([np.diff(trace.events) for trace in answered])),
            "request_ms": percentiles([trace.events[-1] - trace.due for trace in answered]),
        }

    async def _run(
        self, workload: Workload, models: Sequence[str], rate: float, run: int
    ) -> tuple[list[_Trace], float]:
        """The requests that were answered, and the seconds that it all took. A finite `rate` sets Poisson arrivals."""
        requests = workload.draw(_IDS, models, run)
        fields: dict[str, Any] = {"n": workload.samples, "temperature": workload.temperature, "ignore_eos": True}
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        bodies = [
            msgspec.json.encode({"model": adapter, "prompt": prompt, "max_tokens": max_tokens, **fields})
            for prompt, max_tokens, adapter, _ in requests
        ]
        delays = [request.due for request in requests]
        if math.isfinite(rate):
            delays = np.cumsum([0, *np.random.default_rng().exponential(1 / rate, len(requests) - 1)]).tolist()
        start = time.perf_counter()
        traces = [_Trace(start + delay) for delay in delays]
        await asyncio.gather(*map(self._stream, bodies, traces))
        took = time.perf_counter() - start
        if errors := [trace.error for trace in traces if trace.error]:
            if len(errors) == len(traces):
                raise TpRuntimeError(f"every request failed: {errors[0]}")
            log.warning("%d of %d requests failed, the first because %s", len(errors), len(traces), errors[0])
        return [trace for trace in traces if not trace.error], took

    async def _stream(self, body: bytes, trace: _Trace) -> None:
        """Latencies count from when the request was due, so a client that lags cannot flatter the server."""
        await asyncio.sleep(trace.due - time.perf_counter())
        rest = last = b""
        try:
            async with asyncio.timeout(_TIMEOUT):
                async for piece in self._exchange("POST", "/v1/completions", body):
                    *lines, rest = (rest + piece).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data:") and line.rstrip().endswith(b"}"):
                            trace.events.append(time.perf_counter())
                            last = line
            final = msgspec.json.decode(last.removeprefix(b"data:"))
            trace.tokens = final["usage"]["completion_tokens"]
            if not final["choices"]:
                trace.events.pop()
        except (TpRuntimeError, TimeoutError) as error:
            trace.error = str(error) or f"no answer came within {_TIMEOUT:g} s"
        except (msgspec.DecodeError, LookupError, TypeError):
            trace.error = f"the stream ended with {last[:300]!r}, and not with its usage"

    async def _exchange(self, method: str, path: str, body: bytes) -> AsyncIterator[bytes]:
        """The pieces of the response's body."""
        head = f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._headers}Content-Length: {len(body)}\r\n\r\n"
        try:
            reader, writer = await asyncio.open_connection(
                self._url.hostname, self._port, ssl=self._url.scheme == "https"
            )
            with contextlib.closing(writer):
                writer.write(head.encode() + body)
                status, _, headers = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")
                if status.split()[1:2] != [b"200"]:
                    reply = (status.partition(b" ")[2] + b" " + await reader.read(500)).decode(errors="replace")
                    raise TpRuntimeError(f"{path} answered {reply}")
                if b"chunked" not in headers.lower():
                    while piece := await reader.read(1 << 16):
                        yield piece
                    return
                while size := int(await reader.readuntil(b"\r\n"), 16):
                    yield (await reader.readexactly(size + 2))[:-2]
        except (OSError, EOFError, ValueError, asyncio.LimitOverrunError) as error:
            raise TpRuntimeError(f"the connection to {self._url.geturl()} failed: {error}") from error

"""Servers for tests, and their clients."""

import contextlib
import hashlib
import json
import socket
import threading
import time

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tp_runtime import AsyncLLM
from tp_runtime.openai.server import listening
from tp_runtime.openai.server.settings import Settings

KEY = "sk-test-3f9a7c"


def as_async(llm):
    """An `AsyncLLM` on the ranks of an `LLM`, which saves starting more."""
    shared = object.__new__(AsyncLLM)
    shared._engine = llm._engine
    return shared


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def write_tenants(path, **tenants):
    """Each tenant's key is its name."""
    tables = (
        [f"[{name}]", f'key_sha256 = "{hashlib.sha256(name.encode()).hexdigest()}"']
        + [f"{field} = {json.dumps(value)}" for field, value in fields.items()]
        for name, fields in tenants.items()
    )
    path.write_text("".join(f"{line}\n" for table in tables for line in table))
    return path


def raw_post(body, key=KEY, path="/v1/completions"):
    data = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {key}\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode()


@contextlib.contextmanager
def paused(llm):
    """The engine core stands still between two steps, so whatever is sent to it stays unfinished."""
    (core,), stopped, resume = llm._engine.core_client.cores, threading.Event(), threading.Event()
    with core._lock:
        core._call_locked(lambda: stopped.set() or resume.wait())
    try:
        stopped.wait()
        yield
    finally:
        resume.set()


class Served:
    def __init__(self, url):
        self.url, self.port = url, int(url.rpartition(":")[2])
        self.http = httpx.Client(base_url=url, headers={"authorization": f"Bearer {KEY}"}, timeout=60, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=120)

    def as_tenant(self, key):
        """Another client of the same server, which the caller closes."""
        return httpx.Client(base_url=self.url, headers={"authorization": f"Bearer {key}"}, timeout=60, trust_env=False)

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        named = (sample for sample in self.samples() if sample.name == f"tp_runtime_{name}")
        (value,) = (sample.value for sample in named if labels.items() <= sample.labels.items())
        return value

    def close(self):
        self.http.close()
        self.client.close()


@contextlib.contextmanager
def running_server(llm, **settings):
    server = listening.Server(as_async(llm), Settings(base_names=["base"], drain_timeout=0, **settings))
    with listening.bind("127.0.0.1", 0) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 14)  # so that a slow reader is soon felt
        listener.listen(2048)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with contextlib.closing(Served(listening.url_of(listener))) as served:
                served.uvicorn, served.state = server, server.serving
                yield served
        finally:
            server.should_exit = True
            thread.join()

"""What one request or connection may cost."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.serving import KEY, as_async, paused, raw_post, running_server, wait_until
from tp_runtime import SamplingParams
from tp_runtime.openai.server import connections, serving

TEXT = dict(prompt="a", max_tokens=1)


def connect(stack, server, data=b""):
    connection = stack.enter_context(socket.socket())
    connection.settimeout(60)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 14)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(data)
    return connection


def was_closed(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass
    return True


def test_a_small_body_that_asks_for_a_huge_reply_is_refused_before_it_runs(server):
    before = server.metric("prompt_tokens_total")
    body = dict(prompt=[[1] * 500] * 2, n=128, echo=True, logprobs=20, max_tokens=1)
    for stream in (False, True):
        error = server.http.post("/v1/completions", json=body | {"stream": stream}).json()["error"]
        assert error["code"] == "reply_too_large" and "would hold 2688000" in error["message"]
    assert server.metric("prompt_tokens_total") == before and server.metric("requests_accepted") == 0


def test_a_reply_that_grows_too_large_ends_unless_it_is_streamed_and_read(server, monkeypatch):
    monkeypatch.setattr(serving, "MAX_VALUES", 1000)
    body = dict(prompt="a", max_tokens=60, ignore_eos=True, logprobs=20)
    before = server.metric("generated_tokens_total")
    assert server.http.post("/v1/completions", json=body).json()["error"]["code"] == "reply_too_large"
    assert server.metric("generated_tokens_total") - before == 51
    assert '"finish_reason":"length"' in server.http.post("/v1/completions", json=body | {"stream": True}).text
    wait_until(lambda: server.state.memory.total == 0)


def test_a_chat_of_200000_messages_is_refused_by_their_number(server):
    response = server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "a"}] * 200_000})
    assert response.status_code == 400 and "200000 messages" in response.text


def test_a_body_of_countless_arrays_is_not_parsed_but_brackets_in_a_string_are_free(server):
    def post(**fields):
        return server.http.post("/v1/completions", json=TEXT | fields)

    assert "262144 arrays and objects" in post(user='"\\', metadata=[[]] * 300_000).text
    assert post(user='\\"' + "[{" * 300_000).status_code == 200


def test_idle_connections_keep_nobody_out(tiny_llm):
    with running_server(tiny_llm, api_key=KEY) as server, contextlib.ExitStack() as stack:
        server.state.connections.limit = 8
        with paused(tiny_llm):
            busy = connect(stack, server, raw_post(TEXT))
            wait_until(lambda: server.state.queue.total)
            idle = [connect(stack, server, b"GET /v1/mod") for _ in range(40)]
            assert all(map(was_closed, idle[:33]))
            assert server.http.get("/v1/models").status_code == 200 and len(server.state.connections) == 8
        assert busy.recv(12) == b"HTTP/1.1 200"


def test_connections_that_make_no_progress_are_closed_and_free_what_they_held(tiny_llm, monkeypatch):
    bulky = dict(prompt=[1] * 100, n=8, echo=True, logprobs=20, max_tokens=1)
    with running_server(tiny_llm, api_key=KEY) as server, contextlib.ExitStack() as stack:
        unread = [connect(stack, server, raw_post(bulky | {"stream": stream})) for stream in (False, True)]
        wait_until(lambda: len(server.state.connections._stalled_since) == 2)
        assert server.state.memory.total > 2 * 200_000
        monkeypatch.setattr(connections, "IDLE_SECONDS", 0.5)
        monkeypatch.setattr(connections, "STALL_SECONDS", 0.5)
        wait_until(lambda: not (server.state.memory.total or server.state.open_requests.total))
        with paused(tiny_llm):
            waiting = connect(stack, server, raw_post(TEXT))
            half_a_body = connect(stack, server, raw_post(TEXT)[:-5])
            idle = [connect(stack, server, data) for data in (b"", b"GET /v1/mod", raw_post(TEXT, "wrong")[:-5])]
            assert half_a_body.recv(12) == b"HTTP/1.1 408" and all(map(was_closed, idle + unread))
        assert waiting.recv(12) == b"HTTP/1.1 200"


def test_probes_need_no_key_and_tell_degraded_from_down(server, tiny_llm, monkeypatch):
    class Down:
        healthy = False

    def statuses():
        return [anonymous.get(path).status_code for path in ("/health", "/ready", "/live")]

    client = tiny_llm._engine.core_client
    with httpx.Client(base_url=server.url, trust_env=False) as anonymous:
        assert statuses() == [200, 200, 200] and anonymous.head("/ready").status_code == 200
        monkeypatch.setattr(client, "cores", [*client.cores, Down])
        assert statuses() == [503, 200, 200]
        monkeypatch.setattr(client, "cores", [Down])
        assert statuses() == [503, 503, 200]


def test_async_llm_needs_neither_its_loop_nor_the_loops_threads_for_long_work(tiny_llm, zoo, monkeypatch):
    llm, engine, release, adders = as_async(tiny_llm), tiny_llm._engine, threading.Event(), set()
    add = engine.add_requests
    monkeypatch.setattr(engine, "add_requests", lambda *given: adders.add(threading.current_thread()) or add(*given))

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, release.wait)
        try:
            await llm.load_adapter("passing", zoo.adapters("llama")["lora"])
            (answer,) = await llm.generate("a", SamplingParams(max_tokens=1, n=2), "passing")
            await llm.unload_adapter("passing")
        finally:
            release.set()
        return answer

    assert len(asyncio.run(asyncio.wait_for(main(), 60)).outputs) == 2
    assert adders and threading.current_thread() not in adders

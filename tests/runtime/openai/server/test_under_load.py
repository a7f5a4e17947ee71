"""Clients that leave or lag, and the benchmark's client."""

import asyncio
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from typer.testing import CliRunner

from tests.support.serving import KEY, raw_post, running_server, wait_until
from tp_runtime import RankError, SamplingParams, TpRuntimeError
from tp_runtime.cli import app

LONG = dict(prompt="a", max_tokens=500, ignore_eos=True)


def assert_nothing_is_held(server, llm):
    wait_until(lambda: server.metric("requests_accepted") == 0)
    scheduler = llm._engine.core_client.cores[0].scheduler
    wait_until(lambda: not (scheduler.waiting or scheduler.running or scheduler.in_flight))
    assert (
        scheduler.kv_cache_manager.num_free_blocks == scheduler.kv_cache_manager.num_blocks
        and server.metric("kv_cache_usage_ratio") == 0
    )
    assert not scheduler.adapter_manager.demand and not any(
        entry.users for entry in scheduler.adapter_manager._entries.values()
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_request(server, tiny_llm, stream):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(raw_post(LONG | dict(model="lora", n=2, stream=stream)))
        wait_until(lambda: server.metric("requests_running") == 2)
        assert server.metric("kv_cache_usage_ratio") > 0
        requests = list(tiny_llm._engine.core_client.cores[0].scheduler.running)
    assert_nothing_is_held(server, tiny_llm)
    assert all(request.num_tokens < request.max_num_tokens for request in requests)


def test_500_streams_with_random_disconnects_leak_nothing(server, tiny_llm):
    models, generator = ["base", "lora", "dora", "partial"], random.Random(0)
    greedy = dict(max_tokens=6, temperature=0, ignore_eos=True)
    expected = dict(
        zip(models, tiny_llm.generate(["a"] * 4, SamplingParams(**greedy), [None, *models[1:]]), strict=True)
    )
    everyone = asyncio.Barrier(500)

    async def client(model, fate, chance):
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        request = raw_post(LONG | dict(model=model, stream=True) | (greedy if fate == "stays" else {}))
        await everyone.wait()
        writer.write(request[: int(chance * len(request))] if fate == "while sending" else request)
        if fate == "stays":
            events = [line[6:] for line in (await reader.read()).split(b"\n") if line.startswith(b"data: ")]
            assert events.pop() == b"[DONE]"
            assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == expected[model].text
        elif fate == "while reading":
            for _ in range(1 + int(4 * chance)):
                await reader.readuntil(b"\n\n")
        else:
            await asyncio.sleep(2 * chance**3)
        writer.transport.abort()

    async def crowd():
        fates = ["stays", "while sending", "while waiting", "while reading", "while reading"]
        await asyncio.gather(*(client(generator.choice(models), fate, generator.random()) for fate in fates * 100))

    asyncio.run(crowd())
    assert_nothing_is_held(server, tiny_llm)


def test_a_slow_reader_stalls_nobody_and_loses_nothing(server, tiny_llm):
    body = LONG | dict(max_tokens=50, n=12, seed=0, logprobs=20, stream=True)
    transport = httpx.HTTPTransport(socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 14)])
    with (
        httpx.Client(transport=transport, base_url=server.url, headers=server.http.headers, timeout=60) as slow,
        slow.stream("POST", "/v1/completions", json=body) as response,
    ):
        assert_nothing_is_held(server, tiny_llm)  # its answer is finished, though none of it has been read
        whole = server.http.post("/v1/completions", json=body | {"stream": False}).json()
        parts = [json.loads(line[6:])["choices"][0] for line in response.read().split(b"\n\n")[:-2]]
    assert max(len(part["logprobs"]["tokens"]) for part in parts) > 10  # tokens were joined while it lagged
    for choice in whole["choices"]:
        assert "".join(part["text"] for part in parts if part["index"] == choice["index"]) == choice["text"]


def test_bench_drives_a_server_at_a_given_rate(server, monkeypatch):
    monkeypatch.setenv("TP_RUNTIME_API_KEY", KEY)
    before = server.metric("generated_tokens_total")
    command = ["bench", "--url", f"{server.url}/v1/", "--workload", "chat", "--requests", "2", "--repeats", "1"]
    row = json.loads(CliRunner().invoke(app, [*command, "--rate", "20"], catch_exceptions=False).stdout)
    assert server.metric("generated_tokens_total") - before == 2 * 2 + 2 * 256  # the warm-up and the run
    assert (row["adapters"], row["requests"], row["rate"], row["failed"]) == (2, 2, 20, 0)
    assert row["tokens_per_second"] == pytest.approx(256 * row["requests_per_second"], abs=2)
    assert 0 < row["first_token_ms"]["median"] <= row["first_token_ms"]["p99"] < row["request_ms"]["p99"]
    assert 0 < row["between_events_ms"]["median"] <= row["between_events_ms"]["p99"]
    for extra, words in [
        (["nobody"], "404.*'nobody'"),
        (["--api-key", "wrong"], "401"),
        (["-tp", "2"], "server's own"),
    ]:
        with pytest.raises(TpRuntimeError, match=words):
            CliRunner().invoke(app, [*command, *extra], catch_exceptions=False)


def test_a_request_that_fails_in_mid_stream_ends_with_an_error_event(server, tiny_llm):
    (core,) = tiny_llm._engine.core_client.cores
    messages = [{"role": "user", "content": "a"}]
    stream = server.client.chat.completions.create(
        model="dora", messages=messages, n=2, stream=True, extra_body={"ignore_eos": True}
    )
    with core._lock:
        core._call_locked(lambda: core.scheduler.finish_request(core.scheduler.running[0], RankError("rank 1 died")))
    with pytest.raises(openai.APIError, match="rank 1 died"):
        list(stream)
    assert_nothing_is_held(server, tiny_llm)


def test_requests_that_outlast_the_drain_timeout_are_told_so(tiny_llm):
    with running_server(tiny_llm) as closing, ThreadPoolExecutor() as pool:
        body = LONG | dict(n=8)
        whole, streamed = (
            pool.submit(closing.http.post, "/v1/completions", json=body | {"stream": stream})
            for stream in (False, True)
        )
        wait_until(lambda: closing.metric("time_to_first_token_seconds_count") == 16)
        closing.uvicorn.should_exit = True
        assert (whole.result().status_code, streamed.result().status_code) == (503, 200)
        assert "shutting down" in whole.result().text and "shutting down" in streamed.result().text[-300:]
    wait_until(lambda: not tiny_llm._engine.core_client.cores[0].num_unfinished_requests)

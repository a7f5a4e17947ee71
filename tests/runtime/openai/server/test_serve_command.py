"""`tp-runtime serve` in a process of its own, on 2 CPU ranks."""

import contextlib
import re
import shutil
import signal
import socket

import httpx
import pytest
from typer.testing import CliRunner

from tests.support.commands import command_running, ranks_of, survivors
from tests.support.serving import KEY, Served, wait_until, write_tenants
from tp_runtime import ConfigError
from tp_runtime.cli import app

SECRET_PROMPT = "my private words"


def test_it_survives_a_killed_rank_in_mid_stream_and_drains_on_sigterm(zoo, tmp_path):
    log, model = tmp_path / "log", str(zoo.model("llama"))
    arguments = ["serve", model, "-tp", "2", "--engine", "cpu", "--port", "0"]
    arguments += ["--adapter", f"tenant={zoo.adapters('llama')['dora']}"]
    arguments += ["--adapter-dir", tmp_path, "--enable-adapter-loading"]
    request = dict(model="tenant", messages=[{"role": "user", "content": SECRET_PROMPT}], seed=1, max_tokens=100)
    request["extra_body"] = {"ignore_eos": True}
    with command_running(arguments, log, TP_RUNTIME_API_KEY=KEY) as process, contextlib.ExitStack() as stack:
        found = wait_until(lambda: re.search(r"at (http://\S+)\n", log.read_text()) or process.poll(), timeout=180)
        assert process.poll() is None and found[1].startswith("http://127.0.0.1:"), log.read_text()
        server = stack.enter_context(contextlib.closing(Served(found[1])))
        assert [card.id for card in server.client.models.list()] == [model, "tenant"]
        assert server.http.get(f"/metrics?key={KEY}", headers={"authorization": ""}).status_code == 401
        late = shutil.copytree(zoo.adapters("llama")["lora"], tmp_path / "late")
        assert server.client.chat.completions.create(**request | {"model": "late", "max_tokens": 1}).model == "late"
        loaded = server.http.post("/v1/load_lora_adapter", json={"lora_name": "late", "lora_path": str(late)})
        assert loaded.status_code == 200
        undisturbed = server.client.chat.completions.create(**request).choices[0].message.content

        victim = ranks_of(process)[-1]
        stream = server.client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        chunks = [next(stream) for _ in range(3)]
        victim.kill()
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert server.metric("requests_accepted") == 1  # the stream is not over
        chunks += stream
        assert chunks.pop().usage.completion_tokens == 100
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == undisturbed
        assert server.http.get("/health").status_code == 200 and server.metric("rank_restarts_total") == 1

        children = process.children(recursive=True)
        stream = server.client.chat.completions.create(**request, stream=True)
        process.send_signal(signal.SIGTERM)
        assert "".join(chunk.choices[0].delta.content for chunk in stream) == undisturbed
        assert process.wait(60) == 0
        with pytest.raises(httpx.TransportError):
            server.http.get("/health")
        wait_until(lambda: not survivors(children))
    assert KEY not in log.read_text() and SECRET_PROMPT not in log.read_text()


def test_sighup_reloads_the_tenants_and_a_dead_raylet_ends_it_with_the_cause(zoo, tmp_path):
    log, file = tmp_path / "log", write_tenants(tmp_path / "tenants.toml", acme=dict(models=["base"]))
    arguments = ["serve", zoo.model("llama"), "--engine", "cpu", "--port", "0", "--tenants", file]
    with command_running(arguments, log) as process, contextlib.ExitStack() as stack:
        found = wait_until(lambda: re.search(r"at (http://\S+)\n", log.read_text()) or process.poll(), timeout=180)
        assert process.poll() is None, log.read_text()
        server = stack.enter_context(contextlib.closing(Served(found[1])))
        globex = stack.enter_context(server.as_tenant("globex"))
        assert globex.get("/v1/models").status_code == 401
        write_tenants(file, globex=dict(models=["base"]))
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: globex.post("/v1/completions", json=dict(prompt="a", max_tokens=1)).status_code == 200)

        children = process.children(recursive=True)
        (raylet,) = (child for child in survivors(children) if child.name() == "raylet")
        raylet.kill()
        assert process.wait(180) == 1
        wait_until(lambda: not survivors(children))
    assert log.read_text().rpartition("\nerror: ")[2].startswith(f"Ray's raylet (pid {raylet.pid}) has died")


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--enable-adapter-loading"], "needs --adapter-dir"),
        (["--api-key", ""], "API key must be"),
        (["--adapter", "a=b", "--served-model-name", "a"], "both the base model and an adapter"),
        (["--tenants", "absent.toml"], "cannot read the tenants file"),
        ([], "cannot listen on 127.0.0.1"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_is_read(tmp_path, arguments, words):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigError, match=words):
        port = str(taken.getsockname()[1])
        CliRunner().invoke(app, ["serve", str(tmp_path), "--port", port, *arguments], catch_exceptions=False)

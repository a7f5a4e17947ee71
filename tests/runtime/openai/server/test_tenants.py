"""Tenants cannot see or hurt one another."""

import contextlib
import shutil
import socket
from unittest import mock

import pytest

from tests.support.serving import KEY, paused, raw_post, running_server, wait_until, write_tenants
from tp_runtime import RankError, StructuredOutputsParams, grammar
from tp_runtime.adapters.folders import AdapterDir
from tp_runtime.tokenizer import sandbox

TENANTS = dict(
    acme=dict(models=["acme-*", "base", "lora"], weight=3),
    globex=dict(models=["globex-*", "base", "lora", "dora"]),
    initech=dict(models=["partial"], max_sequences=2),
)
TEXT = dict(prompt="a", max_tokens=1)


@pytest.fixture(scope="module")
def root(tmp_path_factory, zoo):
    root = tmp_path_factory.mktemp("tenants-adapters")
    for name in ("acme-1", "globex-1"):
        shutil.copytree(zoo.adapters("llama")["lora"], root / name)
    return root


@pytest.fixture
def served(tiny_llm, root, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_llm._engine.adapter_registry, "_dir", AdapterDir(str(root)))
    file = write_tenants(tmp_path / "tenants.toml", **TENANTS)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(running_server(tiny_llm, api_key=KEY, tenants=file, loadable=root, max_queue=8))
        for name in TENANTS:
            setattr(server, name, stack.enter_context(server.as_tenant(name)))
        yield server


def listed(client):
    return {card["id"] for card in client.get("/v1/models").json()["data"]}


def post(stack, server, body, key, **path):
    """A request whose reply nobody waits for. It ends with the stack."""
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=60))
    connection.sendall(raw_post(body, key, **path))
    return connection


def test_each_key_lists_its_own_models_and_only_the_operator_reads_metrics(served):
    assert listed(served.acme) == {"base", "lora", "acme-1"} and listed(served.initech) == {"partial"}
    assert listed(served.http) >= {"base", "lora", "dora", "partial", "acme-1", "globex-1"}
    assert served.acme.get("/metrics").status_code == 403
    assert served.acme.get("/v1/models", headers={"authorization": "Bearer hooli"}).status_code == 401
    assert served.initech.post("/v1/completions", json=TEXT | {"model": "partial"}).status_code == 200
    for model in ("", "base"):
        assert served.initech.post("/v1/completions", json=TEXT | {"model": model}).status_code == 404


def test_anothers_adapter_is_like_one_that_does_not_exist_on_every_route(served):
    def replies(name):
        chat = dict(messages=[{"role": "user", "content": "a"}])
        bodies = [TEXT, TEXT | dict(prompt=[10**6]), TEXT | dict(temperature=1e9), TEXT | dict(stream=True), chat]
        bodies = [body | {"model": name} for body in [*bodies, dict(input="a"), dict(prompt="a"), dict(tokens=[1])]]
        bodies += [
            dict(lora_name=name),
            dict(lora_name=name, lora_path="acme-1"),
            dict(lora_name="acme-x", lora_path=name),
        ]
        for path, methods in served.acme.get("/openapi.json").json()["paths"].items():
            if "get" in methods:
                yield served.acme.get(path.replace("{name}", name), params={"model": name})
            else:
                yield from (served.acme.post(path, json=body) for body in bodies)

    def seen(name):
        return [
            (reply.url.path.replace(name, "?"), reply.status_code, reply.text.replace(name, "?"))
            for reply in replies(name)
        ]

    missing = seen("nobody")
    assert seen("dora") == seen("globex-1") == missing
    assert sum(status == 404 for _, status, _ in missing) >= 7
    for path, field, body in [("/v1/completions", "model", TEXT), ("/v1/unload_lora_adapter", "lora_name", {})]:
        texts = {
            served.acme.post(path, json=body | {field: name}).text.replace(name, "?") for name in ("acme-0", "dora")
        }
        assert len(texts) == 1


def test_loading_keeps_to_a_tenants_own_names_and_folders(served, root, tmp_path):
    def load(name, path):
        return served.acme.post(
            "/v1/load_lora_adapter", json=dict(lora_name=name, lora_path=str(path), load_inplace=True)
        )

    (root / "acme-link").symlink_to(root / "globex-1")
    (root / "acme-files").mkdir()
    for file in (root / "globex-1").iterdir():
        (root / "acme-files" / file.name).symlink_to(file)
    try:
        paths = [
            "globex-1",
            root / "globex-1",
            "acme-1/../globex-1",
            "globex-1/../acme-1",
            ".",
            "acme-link",
            "acme-files",
        ]
        assert {load("acme-new", path).text for path in paths} == {load("acme-new", "acme-absent").text}
    finally:
        (root / "acme-link").unlink()
        shutil.rmtree(root / "acme-files")
    assert load("globex-new", "acme-1").status_code == 404
    assert load("lora", "acme-1").status_code == 403
    assert served.acme.post("/v1/unload_lora_adapter", json={"lora_name": "lora"}).status_code == 403
    assert load("acme-new", root / "acme-1").status_code == 200
    assert "acme-new" in listed(served.acme) - listed(served.globex)
    assert served.globex.post("/v1/unload_lora_adapter", json={"lora_name": "acme-new"}).status_code == 404
    assert served.acme.post("/v1/unload_lora_adapter", json={"lora_name": "acme-new"}).status_code == 200


def test_a_template_for_tools_cannot_link_to_a_file_that_is_not_the_tenants(served, root, tmp_path):
    (tmp_path / "private").write_text("private")
    link = shutil.copytree(root / "acme-1", root / "acme-tools") / "additional_chat_templates" / "tool_use.jinja"
    link.parent.mkdir()
    try:
        for target in (tmp_path / "private", root / "globex-1" / "adapter_config.json"):
            link.symlink_to(target)
            reply = served.acme.post("/v1/load_lora_adapter", json=dict(lora_name="acme-new", lora_path="acme-tools"))
            assert reply.status_code == 400 and "no link that leads out" in reply.text
            link.unlink()
    finally:
        shutil.rmtree(root / "acme-tools")


@pytest.mark.parametrize("model", ["base", "lora"])
def test_prefixes_are_shared_only_within_a_tenant_and_a_salt(served, model):
    def hits(client, **fields):
        before = served.metric("prefix_cache_tokens_total")
        body = dict(model=model, prompt="a secret that fills several blocks " * 4, max_tokens=1, **fields)
        client.post("/v1/completions", json=body).raise_for_status()
        return served.metric("prefix_cache_tokens_total") > before

    assert [hits(served.acme), hits(served.acme), hits(served.globex), hits(served.http)] == [False, True, False, False]
    assert [hits(served.acme, cache_salt=salt) for salt in "aab"] == [False, True, False]
    assert not hits(served.globex, cache_salt="a")


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_compiled_grammars_are_shared_only_within_a_tenant_and_a_salt(served, tiny_llm, path):
    body = dict(messages=[{"role": "user", "content": "a"}], max_tokens=1) if "chat" in path else TEXT

    def compiles(client, **fields):
        with mock.patch.object(grammar, "_Matchers", wraps=grammar._Matchers) as made:
            client.post(path, json=body | fields | {"structured_outputs": {"regex": path}}).raise_for_status()
        return made.called

    assert [compiles(client) for client in (served.acme, served.acme, served.globex)] == [True, False, True]
    assert [compiles(served.acme, cache_salt=salt) for salt in "aab"] == [True, False, True]
    for number in range(grammar._CACHED_GRAMMARS):
        params = StructuredOutputsParams(regex=f"{path}{number}")
        grammar.compile_grammar(params, tiny_llm._engine.tokenizer, frozenset(), 1, "globex")
    assert not compiles(served.acme) and compiles(served.globex)


def test_a_flood_gives_a_429_only_to_its_own_tenant(served, tiny_llm):
    with contextlib.ExitStack() as stack, paused(tiny_llm):
        post(stack, served, TEXT | {"n": 8}, "globex")
        wait_until(lambda: served.metric("tenant_requests_accepted", tenant="globex") == 8)
        assert served.globex.post("/v1/completions", json=TEXT).status_code == 429
        for _ in range(6):
            post(stack, served, TEXT, "acme")
        wait_until(lambda: served.metric("tenant_requests_accepted", tenant="acme") == 6)
        assert served.acme.post("/v1/completions", json=TEXT).status_code == 429
    wait_until(lambda: served.metric("requests_accepted") == 0)


def test_with_no_file_four_requests_of_1024_sequences_give_no_other_adapter_a_429(server, tiny_llm):
    with contextlib.ExitStack() as stack:
        with paused(tiny_llm), contextlib.ExitStack() as flood:
            for _ in range(4):
                post(flood, server, dict(model="lora", prompt=["a"] * 8, n=128), KEY)
            wait_until(lambda: server.metric("requests_accepted") == 4096)
            assert server.http.post("/v1/completions", json=TEXT | {"model": "lora"}).status_code == 429
            quiet = post(stack, server, TEXT | {"model": "dora"}, KEY)
            wait_until(lambda: server.metric("requests_accepted") == 4097)
        assert quiet.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: not tiny_llm._engine.core_client.cores[0].num_unfinished_requests)


def test_max_sequences_is_a_429_until_there_is_room(served, tiny_llm):
    body = TEXT | {"model": "partial"}
    with contextlib.ExitStack() as stack:
        with paused(tiny_llm):
            first = post(stack, served, body | {"n": 2}, "initech")
            wait_until(lambda: served.metric("requests_accepted") == 2)
            assert served.initech.post("/v1/completions", json=body).status_code == 429
        assert first.recv(12) == b"HTTP/1.1 200"
    assert served.initech.post("/v1/completions", json=body).status_code == 200


def test_pending_unloads_hold_up_nobody(served, tiny_llm):
    names = [f"acme-{number}" for number in range(100, 140)]
    for name in names:
        served.acme.post("/v1/load_lora_adapter", json=dict(lora_name=name, lora_path="acme-1")).raise_for_status()
    with contextlib.ExitStack() as stack:
        with paused(tiny_llm):
            unloads = [
                post(stack, served, {"lora_name": name}, "acme", path="/v1/unload_lora_adapter") for name in names
            ]
            wait_until(lambda: listed(served.acme).isdisjoint(names))
            large = served.globex.post("/v1/completions", json=TEXT | {"prompt": "a" * 100_000})
            load = served.globex.post("/v1/load_lora_adapter", json=dict(lora_name="globex-2", lora_path="globex-1"))
            assert (large.status_code, load.status_code) == (400, 200)
        assert {unload.recv(12) for unload in unloads} == {b"HTTP/1.1 200"}
    tiny_llm.unload_adapter("globex-2")


def test_an_endless_template_fails_only_its_own_chats(served, tiny_llm, root, tmp_path, monkeypatch):
    folder = shutil.copytree(root / "acme-1", tmp_path / "endless")
    (folder / "chat_template.jinja").write_text("{% for a in range(99999) %}{{ range(99999) | sum }}{% endfor %}")
    tiny_llm.load_adapter("acme-endless", folder)
    monkeypatch.setattr(sandbox, "_MAX_SECONDS", 0.1)
    chat = dict(messages=[{"role": "user", "content": "a"}], max_tokens=1)
    with contextlib.ExitStack() as stack:
        stack.callback(tiny_llm.unload_adapter, "acme-endless")
        body = chat | {"model": "acme-endless"}
        endless = [post(stack, served, body, "acme", path="/v1/chat/completions") for _ in range(3)]
        assert served.globex.post("/v1/chat/completions", json=chat).status_code == 200
        for connection in endless:
            with connection.makefile("rb") as reply:
                assert b"the chat template took more than 0.1 s" in reply.read()


def test_bills_equal_usage_and_follow_the_file(served, caplog):
    def bills():
        samples = (sample for sample in served.samples() if sample.name.endswith("_tokens_total"))
        found = {}
        for sample in samples:
            if "tenant" in sample.labels:
                found.setdefault(sample.labels["tenant"], []).append(sample.value)
        return found

    body = dict(prompt=["abc", "de"], n=2, max_tokens=70, ignore_eos=True)
    usage = served.acme.post("/v1/completions", json=body).json()["usage"]
    owed = [usage["prompt_tokens"], usage["completion_tokens"]]
    assert owed == [5, 280] and bills() == {"acme": owed, "globex": [0, 0], "initech": [0, 0], "--api-key": [0, 0]}

    file = served.state.settings.tenants
    file.write_text("[acme]\nweight = 'heavy'\n")
    served.uvicorn.handle_hangup()
    wait_until(lambda: "line 2" in caplog.text)
    assert "lora" in listed(served.globex)
    write_tenants(file, acme=dict(models=["dora"]), hooli=dict(models=[]))
    served.uvicorn.handle_hangup()
    wait_until(lambda: bills() == {"acme": owed, "hooli": [0, 0], "--api-key": [0, 0]})
    assert listed(served.acme) == {"dora"} and served.globex.get("/v1/models").status_code == 401


def test_only_the_operator_reads_why_the_ranks_failed(served, tiny_llm, monkeypatch):
    def fail(requests):
        raise RankError("rank 1 died while loading globex-1")

    monkeypatch.setattr(tiny_llm._engine.core_client, "add_requests", fail)
    tenants, operators = (client.post("/v1/completions", json=TEXT) for client in (served.acme, served.http))
    assert tenants.status_code == operators.status_code == 503
    assert "globex" in operators.text and "globex" not in tenants.text

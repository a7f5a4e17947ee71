"""The key, the limits, and what a bad request gets."""

import http.client
import json
import shutil

import httpx
import openai
import pytest

from tests.support.models import byte_tokenizer, write_adapter
from tests.support.serving import KEY, running_server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

TEXT = dict(model="base", prompt="a", max_tokens=1)
CHAT = dict(model="base", messages=[{"role": "user", "content": "a"}], max_tokens=1)


def refusal(response, status):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]


def test_the_key_guards_all_but_health(server):
    with httpx.Client(base_url=server.url, trust_env=False) as anonymous:
        assert anonymous.get("/health").status_code == anonymous.head("/health").status_code == 200
        for path in ("/v1/models", "/metrics", "/openapi.json", "/absent", "/v1/completions", "/v1/load_lora_adapter"):
            refusal(anonymous.get(path), 401)
        for header in (KEY, f"Basic {KEY}", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", b"Bearer \xff"):
            refusal(anonymous.post("/v1/completions", json=TEXT, headers={"authorization": header}), 401)
        assert anonymous.get("/v1/models", headers={"authorization": f"bearer {KEY}"}).status_code == 200
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize("stream", [False, True])
def test_requests_that_the_model_cannot_take(server, stream):
    with pytest.raises(openai.NotFoundError, match="'nobody' does not exist") as caught:
        server.client.chat.completions.create(**CHAT | {"model": "nobody"}, stream=stream)
    assert caught.value.code == "model_not_found"
    for prompt, words in [
        ("", "empty"),
        ([], "empty"),
        ("x" * 512, "max_model_len"),
        ([[1], [301]], "prompt 1: .*301"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            server.client.completions.create(**TEXT | {"prompt": prompt}, stream=stream)
    with pytest.raises(openai.BadRequestError, match="tools is not supported") as caught:
        server.client.chat.completions.create(**CHAT, tools=[{"type": "function", "function": {"name": "f"}}])
    assert caught.value.param == "tools"
    assert server.metric("requests_accepted") == 0
    assert server.client.completions.create(**TEXT).usage.total_tokens == 2


def test_errors_of_http_have_openais_shape_too(server):
    refusal(server.http.get("/v1/embeddings"), 404)
    refusal(server.http.get("/v1/completions"), 405)
    assert "not valid JSON" in refusal(server.http.post("/v1/completions", content=b'{"prompt": '), 400)["message"]
    assert "nested" in refusal(server.http.post("/v1/completions", content=b"[" * 1_000_000), 400)["message"]


def test_a_large_body_is_refused_before_it_is_sent_or_as_it_passes_the_limit(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    connection.request("POST", "/v1/completions", headers={"authorization": f"Bearer {KEY}", "content-length": 1 << 40})
    response = connection.getresponse()
    assert (response.status, json.load(response)["error"]["code"]) == (413, "too_large")
    connection.close()
    refusal(server.http.post("/v1/completions", content=(b" " * (1 << 20) for _ in range(9))), 413)


def test_a_full_queue_is_a_429_until_there_is_room(tiny_llm):
    with running_server(tiny_llm, max_queue=2) as small:
        assert "queue holds 2" in refusal(small.http.post("/v1/completions", json=TEXT | {"n": 3}), 400)["message"]
        long = TEXT | dict(n=2, max_tokens=60, stream=True, extra_body={"ignore_eos": True})
        with small.client.completions.create(**long) as stream:
            with pytest.raises(openai.RateLimitError) as caught:
                small.client.completions.create(**TEXT)
            assert caught.value.response.headers["retry-after"] == "1"
            assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 2
        assert small.client.completions.create(**TEXT | {"n": 2}).usage.completion_tokens == 2
        off = small.http.post("/v1/load_lora_adapter", json={"lora_name": "x", "lora_path": "x"})
        assert "--enable-adapter-loading" in refusal(off, 404)["message"]


def test_loading_and_unloading_adapters(server, zoo, adapter_dir):
    def text(model):
        return server.client.completions.create(model=model, prompt="Hi", max_tokens=8, temperature=0).choices[0].text

    def load(path, name="tenant", **fields):
        return server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path), **fields})

    for name in ("lora", "dora"):
        shutil.copytree(zoo.adapters("llama")[name], adapter_dir / f"{name}-copy")
    assert load("lora-copy").text == "Success: LoRA adapter 'tenant' added successfully."
    assert "tenant" in [card.id for card in server.client.models.list()]
    assert text("tenant") == text("lora") != text("dora")
    assert "already" in refusal(load("dora-copy"), 400)["message"]
    assert "base model" in refusal(load("dora-copy", name="base"), 400)["message"]
    assert load(adapter_dir / "dora-copy", load_inplace=True).status_code == 200
    assert text("tenant") == text("dora")
    assert server.http.post("/v1/unload_lora_adapter", json={"lora_name": "tenant"}).status_code == 200
    refusal(server.http.post("/v1/unload_lora_adapter", json={"lora_name": "tenant"}), 404)
    with pytest.raises(openai.NotFoundError):
        text("tenant")


def test_loading_is_confined_to_the_adapter_folder(server, zoo, adapter_dir):
    outside = shutil.copytree(zoo.adapters("llama")["lora"], f"{adapter_dir}-sibling")
    (adapter_dir / "linked-folder").symlink_to(outside)
    (adapter_dir / "linked-files").mkdir()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (adapter_dir / "linked-files" / name).symlink_to(f"{outside}/{name}")
    for path in (outside, f"../{adapter_dir.name}-sibling", "linked-folder", "linked-files", "absent", "a\0b"):
        response = server.http.post("/v1/load_lora_adapter", json={"lora_name": "out", "lora_path": path})
        assert "inside the server's --adapter-dir" in refusal(response, 400)["message"]


def test_an_adapters_own_tokens_are_spelt_by_its_tokenizer(server, tiny_llm, zoo, tmp_path):
    write_adapter(zoo.model("llama"), tmp_path, target_modules=["q_proj"], trainable_token_indices=[300])
    byte_tokenizer().save_pretrained(tmp_path)
    for path in tmp_path.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("[300]", "<own>"))
    tiny_llm.load_adapter("own-tokens", tmp_path)
    try:
        request = TEXT | dict(model="own-tokens", prompt=[300], echo=True, logprobs=0, logit_bias={"300": 100})
        (choice,) = server.client.completions.create(**request).choices
        assert (choice.text, choice.logprobs.tokens) == ("<own><own>", ["<own>", "<own>"])
    finally:
        tiny_llm.unload_adapter("own-tokens")


def test_an_adapters_own_template_is_used_and_runs_in_a_sandbox(server, tiny_llm, zoo, tmp_path):
    folder = shutil.copytree(zoo.adapters("llama")["lora"], tmp_path / "adapter")
    template = (
        "{% if peek %}{{ messages.__class__.__name__.upper() }}{% endif %}{{ greeting }}{{ messages[0].content }}"
    )
    (folder / "chat_template.jinja").write_text(template)
    tiny_llm.load_adapter("templated", folder)

    def post(**variables):
        return server.http.post(
            "/v1/chat/completions", json=CHAT | {"model": "templated", "chat_template_kwargs": variables}
        )

    try:
        assert post().json()["usage"]["prompt_tokens"] == len("a")
        assert post(greeting="Hi, ").json()["usage"]["prompt_tokens"] == len("Hi, a")
        assert "unsafe" in refusal(post(peek=True), 400)["message"]
        assert "chat_template is not a variable" in refusal(post(chat_template="x"), 400)["message"]
    finally:
        tiny_llm.unload_adapter("templated")

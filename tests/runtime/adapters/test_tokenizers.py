"""What an adapter was saved with applies to its requests, on every path, and one call sees one version."""

import asyncio
import json
import shutil

import huggingface_hub
import pytest
import transformers

from tests.support.batch_files import chat_line, read_rows, write_lines
from tests.support.models import EOS, VOCABULARY, byte_tokenizer
from tests.support.serving import as_async, running_server
from tp_runtime import AdapterError, SamplingParams
from tp_runtime.adapters.folders import find_adapter
from tp_runtime.openai.batch.identity import Identity
from tp_runtime.openai.batch.job import Job
from tp_runtime.openai.batch.output import Output
from tp_runtime.openai.batch.source import Source
from tp_runtime.openai.protocol.bodies import CompletionBody
from tp_runtime.openai.protocol.models import Models
from tp_runtime.options import Options
from tp_runtime.tokenizer.files import TokenizerFiles

CHAT = [{"role": "user", "content": "Hi"}]
TEMPLATE = "{{ messages[0].content }}{{ eos_token }}"
LAST = VOCABULARY - 1


def forcing(token):
    return SamplingParams(max_tokens=3, temperature=0, logit_bias={token: 100})


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def with_own_end_token(folder):
    """The last token becomes `<end>`, which ends each turn of the template."""
    byte_tokenizer().save_pretrained(folder)
    for path in folder.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace(f"[{LAST}]", "<end>"))
    edit_json(folder / "tokenizer_config.json", eos_token="<end>")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return transformers.AutoTokenizer.from_pretrained(folder)


def in_slow_layout(folder):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.model.save(str(folder))
    (folder / "added_tokens.json").write_text(json.dumps({"</s>": EOS, "<sql>": EOS + 1}))
    settings = dict(tokenizer_class="GPT2Tokenizer", **dict.fromkeys(["bos_token", "eos_token", "unk_token"], "</s>"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return transformers.AutoTokenizer.from_pretrained(folder)


def test_a_plain_loras_tokens_end_token_and_template_apply_on_every_path(llm, zoo, edited, tmp_path):
    folder = edited()
    prompt = with_own_end_token(folder).apply_chat_template(CHAT, return_dict=False)
    assert prompt[-1] == LAST
    llm.load_adapter("tuned", folder)
    (output,) = llm.chat(CHAT, forcing(LAST), "tuned")
    assert (output.prompt_token_ids, output.token_ids, output.finish_reason) == (prompt, [LAST], "stop")
    assert llm.chat(CHAT, forcing(LAST))[0].finish_reason == "length"

    line = chat_line("a", "tuned", "Hi", logit_bias={LAST: 100}, logprobs=True, return_token_ids=True)
    write_lines(tmp_path / "in.jsonl", [line])
    source, identity = Source(tmp_path / "in.jsonl"), Identity(zoo.model("llama"), Options(), {"tuned": folder})
    with Output(tmp_path / "out.jsonl", source, identity) as rows:
        Job(llm, ["base"], source, rows).run()
    with running_server(llm) as server:
        served = server.http.post(line["url"], json=line["body"]).json()
    for body in (served, read_rows(tmp_path / "out.jsonl")[0]["response"]["body"]):
        (choice,) = body["choices"]
        assert (choice["prompt_token_ids"], choice["finish_reason"]) == (prompt, "stop")
        assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["<end>"]


def test_the_slow_layout_with_the_models_template(llm, edited):
    folder = edited()
    theirs = in_slow_layout(folder)
    llm.load_adapter("slow", folder)
    (output,) = llm.generate("a<sql>", forcing(EOS + 1), "slow")
    assert (output.prompt_token_ids, output.text) == (theirs.encode("a<sql>"), "<sql>" * 3)
    expected = theirs.apply_chat_template(
        CHAT, chat_template=byte_tokenizer().chat_template, add_generation_prompt=True, return_dict=False
    )
    assert llm.chat(CHAT, forcing(1), "slow")[0].prompt_token_ids == expected


@pytest.mark.parametrize(
    "name, fields",
    [
        ("tokenizer_config.json", {"eos_token": f"[{LAST}]"}),
        ("special_tokens_map.json", {"eos_token": {"content": f"[{LAST}]", "lstrip": False}}),
        ("generation_config.json", {"eos_token_id": [5, float(LAST)]}),
    ],
)
def test_an_end_token_that_was_saved_without_a_vocabulary(llm, edited, name, fields):
    folder = edited()
    (folder / name).write_text(json.dumps(fields), "utf-8-sig")
    llm.load_adapter("ends", folder)
    outputs = llm.generate(["a"] * 2, [forcing(LAST), forcing(EOS)], "ends")
    assert [output.token_ids for output in outputs] == [[LAST], [EOS]]


def test_a_vocabulary_that_was_saved_without_settings_keeps_the_models_special_tokens(llm, zoo, edited):
    folder = edited()
    shutil.copy(zoo.model("llama") / "tokenizer.json", folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    llm.load_adapter("bare", folder)
    assert llm.chat(CHAT, forcing(1), "bare")[0].prompt_token_ids == byte_tokenizer().encode("Hi</s>")


@pytest.mark.parametrize("name, data", [("tokenizer.json", "{}"), ("generation_config.json", '{"eos_token_id": "x"}')])
def test_a_damaged_file_refuses_the_adapter(llm, edited, name, data):
    folder = edited()
    (folder / name).write_text(data)
    with pytest.raises(AdapterError, match=r"the adapter 'damaged': .*(tokenizer|eos_token_id)"):
        llm.load_adapter("damaged", folder)


def test_equal_tokenizers_are_held_once_and_equal_files_are_not_parsed(llm, zoo, edited, monkeypatch):
    parsed, parse = [], TokenizerFiles.parse
    monkeypatch.setattr(TokenizerFiles, "parse", lambda files: parsed.append(files.folder) or parse(files))
    folder, engine = edited(), llm._engine

    def load(name):
        (folder / "chat_template.jinja").write_text(name)
        llm.load_adapter(name, folder)
        assert llm.chat(CHAT, forcing(1), name)[0].prompt_token_ids == byte_tokenizer().encode(name)
        return engine.tokenizer_for(engine.resolve_adapter(name))

    transformers.AutoTokenizer.from_pretrained(zoo.model("llama"), padding_side="left").save_pretrained(folder)
    assert load("copy") is engine.tokenizer and not parsed
    edit_json(folder / "tokenizer.json", truncation=dict(max_length=2, stride=0, strategy="LongestFirst"))
    assert load("saved again") is load("saved again too") is engine.tokenizer and len(parsed) == 1
    with_own_end_token(folder)
    assert load("own") is load("own too") is not engine.tokenizer and len(parsed) == 2


def test_the_hub_is_asked_for_every_file_that_applies(edited, monkeypatch):
    folder, fetched = edited(), set()
    in_slow_layout(folder)
    for name in ("tokenizer.model", "special_tokens_map.json", "generation_config.json", "chat_template.jinja"):
        (folder / name).touch()
    wanted = {path.name for path in folder.iterdir()} - {"README.md"} | {"additional_chat_templates/tool_use.jinja"}

    def download(name, revision, **patterns):
        listed = [*wanted, "README.md", "adapter_model.bin", "optimizer.pt", "tokenizer.old/tokenizer.json"]
        fetched.update(huggingface_hub.utils.filter_repo_objects(listed, **patterns))
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file, revision: folder / file)
    assert (find_adapter("tenant/sql"), fetched) == (folder, wanted)


@pytest.mark.parametrize("way", ["generate", "chat", "async chat", "body"])
def test_a_replacement_in_the_middle_of_a_call_does_not_split_it(llm, zoo, way):
    adapters, params = zoo.adapters("llama"), SamplingParams(max_tokens=2, temperature=0)

    class Replacing(list):
        """A prompt or conversation that replaces the adapter when it is read."""

        def __iter__(self):
            llm.load_adapter("policy", adapters["dora"], replace=True)
            return super().__iter__()

    llm.load_adapter("policy", adapters["lora"])
    if way == "body":
        old, body = llm._engine.resolve_adapter("policy"), CompletionBody(model="policy", prompt=[], n=2)
        body.prompt = [Replacing([5]), [6]]
        assert [request.adapter for request in Models(llm._engine, ["base"]).requests(body)] == [old] * 4
    else:
        prompt, call = ([5, 6], llm.generate) if way == "generate" else (CHAT, llm.chat)
        (expected,) = call(prompt, params, "lora")
        arguments = [Replacing(prompt), prompt], params, "policy"
        for output in asyncio.run(as_async(llm).chat(*arguments)) if way == "async chat" else call(*arguments):
            assert output.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert {info.name: info.kind for info in llm.adapters()}["policy"] == "dora"

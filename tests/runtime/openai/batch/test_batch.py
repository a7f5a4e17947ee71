"""Batch jobs on the shared ranks. The command itself is in test_batch_command.py."""

import json
import shutil

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.support.batch_files import chat_line, completion_line, read_rows, texts, write_lines
from tp_runtime import ConfigError, RankError, SamplingParams
from tp_runtime.openai.batch.identity import Identity
from tp_runtime.openai.batch.job import Job
from tp_runtime.openai.batch.output import Output
from tp_runtime.openai.batch.source import Source
from tp_runtime.options import Options

LINES = [
    completion_line("a", "base", "Hello"),
    completion_line("b", "dora", [5, 6, 7], n=2, temperature=1, seed=3),
    chat_line("c", "lora", "Grüß dich \u2028 ☃"),
    completion_line("d", "partial", "World", logprobs=2, echo=True),
]


@pytest.fixture
def run(tiny_llm, zoo, tmp_path):
    def run(model=None, adapters=None, split=False, **options):
        source = Source(tmp_path / "in.jsonl")
        identity = Identity(model or zoo.model("llama"), Options(**options), adapters or zoo.adapters("llama"), split)
        with Output(tmp_path / "out.jsonl", source, identity) as output:
            Job(tiny_llm, ["base"], source, output).run()
        return read_rows(tmp_path / "out.jsonl")

    write_lines(tmp_path / "in.jsonl", LINES)
    return run


def test_rows_are_in_openais_format_and_the_model_picks_the_adapter(run, tiny_llm):
    rows = {row["custom_id"]: row for row in run()}
    assert [rows[name]["tp_runtime"]["line"] for name in "abcd"] == [1, 2, 3, 4]
    assert all(row["error"] is None and row["response"]["status_code"] == 200 for row in rows.values())
    greedy = SamplingParams(max_tokens=6, temperature=0)
    plain = Completion.model_validate(rows["a"]["response"]["body"])
    assert plain.choices[0].text == tiny_llm.generate("Hello", greedy)[0].text
    chat = ChatCompletion.model_validate(rows["c"]["response"]["body"])
    assert chat.model == "lora"
    assert chat.choices[0].message.content == tiny_llm.chat(LINES[2]["body"]["messages"], greedy, "lora")[0].text
    sampled = tiny_llm.generate([[5, 6, 7]] * 2, [SamplingParams(max_tokens=6, seed=seed) for seed in (3, 4)], "dora")
    assert texts(rows.values())["b"] == [answer.text for answer in sampled]


def test_each_bad_line_becomes_an_error_row_and_the_rest_go_on(run, tmp_path):
    good = completion_line("good", "base", "Hi")
    bad = [
        (b'{"custom_id": "cut', None, "not valid JSON"),
        (b'{"custom_id": "\xff"}', None, "UTF-8"),
        (b"[1]", None, "JSON object"),
        (b"[" * 100_000, None, "nested"),
        (b" " * (9 << 20) + b"{}", None, "8 MiB"),
        (good | {"custom_id": 7}, None, "custom_id"),
        (good, None, "'good' is a repeat of line 1"),
        (good | {"custom_id": "url", "url": "/v1/embeddings"}, "url", "/v1/embeddings"),
        (good | {"custom_id": "method", "method": "GET"}, "method", "POST"),
        (good | {"custom_id": "body", "body": None}, "body", "body"),
        (completion_line("model", "nobody", "Hi"), "model", "'nobody' does not exist"),
        (completion_line("long", "base", "x" * 600), "long", "max_model_len"),
        (completion_line("stream", "base", "Hi", stream=True), "stream", "stream"),
        (chat_line("tools", "base", "Hi", tools=[{"name": "f"}]), "tools", "tools is not supported"),
    ]
    write_lines(tmp_path / "in.jsonl", [good, b"", *(line for line, _, _ in bad), good | {"custom_id": "last"}])
    rows = {row["tp_runtime"]["line"]: row for row in run()}
    assert len(rows) == len(bad) + 2
    assert texts(rows.values()).keys() == {"good", "last"}
    for number, (_, custom_id, words) in enumerate(bad, 3):
        row = rows[number]
        assert (row["custom_id"], row["response"], row["error"]["line"]) == (custom_id, None, number)
        assert row["error"]["message"].startswith(f"line {number}: ") and words in row["error"]["message"]


@pytest.mark.parametrize(
    "encoding, ending", [("utf-8-sig", "\r\n"), ("utf-8", "\n \n\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_files_as_editors_save_them_give_the_same_answers(run, tmp_path, encoding, ending):
    clean = run()
    (tmp_path / "out.jsonl").unlink()
    lines = [json.dumps(line | {"method": "post"}, ensure_ascii=False) for line in LINES]
    (tmp_path / "in.jsonl").write_bytes(ending.join(lines).encode(encoding))
    rows = run()
    assert len(rows) == len(LINES) and texts(rows) == texts(clean)


def test_a_run_after_a_cut_anywhere_keeps_the_finished_rows_and_does_the_rest(run, tmp_path):
    write_lines(tmp_path / "in.jsonl", [*LINES, b"broken", LINES[0]])
    expected, whole = texts(run()), (tmp_path / "out.jsonl").read_bytes()
    ends = [index + 1 for index, byte in enumerate(whole) if byte == ord("\n")]
    for cut, zeros in [(1, 0), (30, 0), (0, 9), (ends[2] - 1, 0), (ends[2], 9), (ends[3] + 200, 9), (len(whole), 0)]:
        (tmp_path / "out.jsonl").write_bytes(whole[:cut] + bytes(zeros))
        rows = run()
        kept = max(end for end in [0, *ends] if end <= cut + 1)
        assert (tmp_path / "out.jsonl").read_bytes().startswith(whole[:kept])
        assert sorted(row["tp_runtime"]["line"] for row in rows) == [1, 2, 3, 4, 5, 6]
        assert sorted(row["custom_id"] for row in rows if row["custom_id"]) == list("abcd")
        assert texts(rows) == expected


def test_it_refuses_the_output_of_another_job_and_leaves_it_as_it_is(run, zoo, tmp_path):
    run()
    output, adapters = tmp_path / "out.jsonl", zoo.adapters("llama")
    torn = output.read_bytes() + b'{"id":"batch_req_12'
    retrained = shutil.copytree(zoo.model("llama"), tmp_path / "retrained")
    weights = (retrained / "model.safetensors").read_bytes()
    (retrained / "model.safetensors").write_bytes(weights[:-20_000] + bytes(20_000))

    def refused(words, content=torn, **settings):
        output.write_bytes(content)
        with pytest.raises(ConfigError, match=words):
            run(**settings)
        assert output.read_bytes() == content

    refused("different model", model=retrained)
    refused("different model", quantization="fp8")
    refused("different adapter under the name 'dora'", adapters=adapters | {"dora": adapters["lora"]})
    refused("written without --split-reasoning", split=True)
    refused("written with --split-reasoning", torn.replace(b'"flags":[]', b'"flags":["--split-reasoning"]'))
    refused("written without --tool-call-parser=hermes", tool_call_parser="hermes")
    refused("written without --generation-config=auto", generation_config="auto")
    refused("written without --logprobs-mode=processed_logprobs", logprobs_mode="processed_logprobs")
    for index, file in enumerate(["chat_template.json", "additional_chat_templates/tool_use.jinja"]):
        model = shutil.copytree(zoo.model("llama"), tmp_path / f"model{index}")
        adapter = shutil.copytree(adapters["dora"], tmp_path / f"adapter{index}")
        for folder in (model, adapter):
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_text('{"chat_template": "edited"}')
        refused("different chat templates", model=model)
        refused("different chat templates", adapters=adapters | {"dora": adapter})
    refused("format 2", torn.replace(b'"format":1', b'"format":2'))
    refused("second time", torn.splitlines(keepends=True)[0] * 2)
    refused("line 1 is not a row", b"notes with no final newline")
    refused("line 1 is not a row", b'{"id":"batch_req_1","custom_id":"a","response":null,"error":null}\n')
    refused("line 1 is not a row", (tmp_path / "in.jsonl").read_bytes())
    write_lines(tmp_path / "in.jsonl", [*LINES[:3], completion_line("d", "partial", "Moon")])
    refused("different input")


def test_it_resumes_when_the_files_have_only_moved_or_been_saved_again(run, zoo, tmp_path):
    rows = run()
    for name in ("in.jsonl", "out.jsonl"):
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + (tmp_path / name).read_bytes().replace(b"\n", b"\r\n"))
    assert run(model=shutil.copytree(zoo.model("llama"), tmp_path / "moved")) == rows


def test_paths_that_cannot_work_are_named(run, zoo, tmp_path):
    source, identity = Source(tmp_path / "in.jsonl"), Identity(zoo.model("llama"), Options(), {})
    with pytest.raises(ConfigError, match="is missing"):
        Source(tmp_path / "absent")
    for path in (source.path, tmp_path, source.path / "below"):
        with pytest.raises(ConfigError, match=f"output {path}"):
            Output(path, source, identity)
    with Output(tmp_path / "out.jsonl", source, identity), pytest.raises(ConfigError, match="another job"):
        run()


def test_a_request_that_fails_alone_becomes_an_error_row(run, tiny_llm, monkeypatch):
    submit = tiny_llm._engine.add_requests

    def fail_one(requests, deliver, *arguments):
        if requests[0].token_ids != [5, 6, 7]:
            return submit(requests, deliver, *arguments)
        for index in range(len(requests)):
            deliver(index, RankError("it killed the ranks"))

    monkeypatch.setattr(tiny_llm._engine, "add_requests", fail_one)
    rows = run()
    assert texts(rows).keys() == set("acd")
    assert [row["error"]["code"] for row in rows if row["custom_id"] == "b"] == ["unavailable"]


def test_when_the_ranks_are_gone_for_good_the_job_stops_and_blames_no_line(run, tiny_llm, tmp_path, monkeypatch):
    def fail_all(requests, deliver, *arguments):
        for index in range(len(requests)):
            deliver(index, RankError("gave up"))

    with monkeypatch.context() as patch, pytest.raises(RankError, match="gave up"):
        patch.setattr(tiny_llm._engine, "add_requests", fail_all)
        run()
    assert read_rows(tmp_path / "out.jsonl") == []
    assert texts(run()).keys() == set("abcd")

"""Tools, reasoning and the everyday fields, in `LLM` and in batch jobs."""

import asyncio
import json
import shutil

import pytest

from tests.support import agent
from tests.support.agent import ANSWER, CALLS, QUESTION, RESULT, THOUGHT
from tests.support.models import EOS, byte_tokenizer
from tests.support.serving import as_async
from tp_runtime import LLM, ModelError, RequestError, SamplingParams
from tp_runtime.frontend.generation_config import sampling_defaults
from tp_runtime.openai.batch.identity import Identity
from tp_runtime.openai.batch.job import Job
from tp_runtime.openai.batch.output import Output
from tp_runtime.openai.batch.source import Source
from tp_runtime.openai.protocol.bodies import ChatBody
from tp_runtime.openai.protocol.models import Models

USER, TOOLS = {"role": "user", "content": QUESTION}, [{"type": "function", "function": {"name": "weather"}}]
THEIRS = byte_tokenizer()


def greedy(**fields):
    return SamplingParams(**{"max_tokens": 200, "temperature": 0} | fields)


@pytest.fixture(scope="module", autouse=True)
def folder(tiny_llm, zoo):
    with agent.loaded(tiny_llm, zoo) as folder:
        yield folder


def test_a_round_of_calls_results_and_answer(tiny_llm):
    (reply,) = tiny_llm.chat([USER], greedy(n=2), "agent", tools=TOOLS)
    for sample in reply.outputs:
        assert (sample.reasoning, sample.content, [call["function"] for call in sample.tool_calls]) == (
            THOUGHT,
            "",
            CALLS,
        )
    assert reply.text == agent.agent_tokenizer().decode(reply.token_ids[:-1])
    turn = {"role": "assistant", "content": reply.content, "reasoning": reply.reasoning, "tool_calls": reply.tool_calls}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": RESULT} for call in reply.tool_calls]
    (last,) = asyncio.run(as_async(tiny_llm).chat([USER, turn, *results], greedy(), "agent", tools=TOOLS))
    assert (last.content, last.reasoning, last.tool_calls) == (ANSWER, None, [])
    assert (
        last.prompt_token_ids[: len(reply.prompt_token_ids + reply.token_ids)]
        == reply.prompt_token_ids + reply.token_ids
    )


def test_a_batch_job_answers_as_the_server_does(tiny_llm, zoo, folder, tmp_path):
    common = {"model": "agent", "temperature": 0}
    lines = {
        "tools": ("/v1/chat/completions", {"messages": [USER], "tools": TOOLS}),
        "plain": ("/v1/chat/completions", {"messages": [USER]}),
        "response": ("/v1/responses", {"input": QUESTION}),
    }
    written = (
        json.dumps({"custom_id": name, "url": url, "body": common | body}) for name, (url, body) in lines.items()
    )
    (tmp_path / "in").write_text("\n".join(written))
    source, identity = (
        Source(tmp_path / "in"),
        Identity(zoo.model("llama"), tiny_llm._engine.options, {"agent": folder}, split_reasoning=True),
    )
    with Output(tmp_path / "out", source, identity) as output:
        Job(tiny_llm, ["base"], source, output).run()
    rows = {row["custom_id"]: row["response"]["body"] for row in map(json.loads, (tmp_path / "out").open())}
    calls = rows["tools"]["choices"][0]["message"]["tool_calls"]
    assert [json.loads(call["function"]["arguments"]) for call in calls] == [call["arguments"] for call in CALLS]
    assert rows["plain"]["choices"][0]["message"]["content"] == ANSWER
    assert [item["content"][0]["text"] for item in rows["response"]["output"]] == [THOUGHT, ANSWER]


def test_each_adapter_has_its_own_format_and_may_have_a_template_for_tools(tiny_llm, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "other", ignore=shutil.ignore_patterns("chat_template.jinja"))
    (tmp_path / "other/additional_chat_templates").mkdir()
    as_mistral = "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"
    edited = agent.TEMPLATE.replace("<tool_call>{{ call.function | tojson }}</tool_call>", as_mistral)
    edited = edited.replace("<think>", "").replace("</think>", "")
    (tmp_path / "other/additional_chat_templates/tool_use.jinja").write_text(edited)
    tiny_llm.load_adapter("other", tmp_path / "other")
    try:
        replies = tiny_llm.chat([[USER]] * 2, greedy(), ["agent", "other"], tools=TOOLS, tool_choice="weather")
        assert tiny_llm.chat([USER], greedy(max_tokens=1), "other")[0].prompt_token_ids == THEIRS.apply_chat_template(
            [USER], add_generation_prompt=True, return_dict=False
        )
    finally:
        tiny_llm.unload_adapter("other")
    assert ["<tool_call>" in reply.text for reply in replies] == [True, False] and "[TOOL_CALLS]" in replies[1].text
    assert [reply.tool_calls[0]["function"] for reply in replies] == [{"name": "weather", "arguments": {}}] * 2


def test_what_the_template_is_given(tiny_llm, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "echo")
    (tmp_path / "echo/chat_template.jinja").write_text("{{ reasoning_effort }} {{ enable_thinking }}")
    tiny_llm.load_adapter("echo", tmp_path / "echo")
    try:
        (reply,) = tiny_llm.chat([USER], greedy(max_tokens=1), "echo", chat_template_kwargs={"enable_thinking": 0})
        bodies = (
            ChatBody.parse({"model": "echo", "messages": [USER], "reasoning_effort": one}) for one in ("low", "none")
        )
        prompts = [Models(tiny_llm._engine, ["base"]).requests(body)[0].token_ids for body in bodies]
    finally:
        tiny_llm.unload_adapter("echo")
    assert list(map(THEIRS.decode, [reply.prompt_token_ids, *prompts])) == [" 0", "low True", "none False"]


@pytest.mark.parametrize("option", [{"continue_final_message": True}, {"add_generation_prompt": False}])
def test_the_end_of_the_prompt_is_transformers(tiny_llm, option):
    messages = [USER, {"role": "assistant", "content": "Well,"}]
    expected = THEIRS.apply_chat_template(messages, return_dict=False, **option)
    assert tiny_llm.chat(messages, greedy(max_tokens=1), **option)[0].prompt_token_ids == expected


def test_an_image_is_refused(tiny_llm):
    with pytest.raises(RequestError, match=r"messages\[0\].content\[1\] is of type 'image', but only text"):
        tiny_llm.chat([{"role": "user", "content": [{"type": "text", "text": "What?"}, {"type": "image"}]}])


def test_how_an_answer_stops(tiny_llm):
    dot, whole = THEIRS.convert_tokens_to_ids("."), f"<think>{THOUGHT}</think>{ANSWER}"
    cases = [
        (greedy(), whole, None),
        (greedy(skip_special_tokens=False), whole, None),
        (greedy(skip_special_tokens=False, include_stop_str_in_output=True), whole + "</s>", None),
        (greedy(stop=["fine", "k."]), "<think>As", "k."),
        (greedy(stop="k.", include_stop_str_in_output=True), "<think>Ask.", "k."),
        (greedy(stop="k>", min_tokens=2), "<think>Ask.</thin", "k>"),
        (greedy(stop_token_ids=[dot]), "<think>Ask", dot),
    ]
    replies = tiny_llm.chat([[USER]] * len(cases), [params for params, _, _ in cases], "agent")
    assert [(reply.text, reply.stop_reason) for reply in replies] == [case[1:] for case in cases]
    shown = greedy(max_tokens=2, ignore_eos=True, logit_bias={EOS: 100}, skip_special_tokens=False)
    assert [part.text for part in tiny_llm.stream("Hi", shown)] == ["</s>"] * 2


def test_get_tokenizer_is_a_copy_with_the_adapters_template(tiny_llm):
    assert tiny_llm.get_tokenizer("agent").chat_template == agent.TEMPLATE
    tiny_llm.get_tokenizer().add_tokens(["Hi"])
    assert tiny_llm.get_tokenizer().encode("Hi") == THEIRS.encode("Hi") == tiny_llm.generate("Hi")[0].prompt_token_ids


def test_a_model_with_sampling_defaults_and_a_bos_token(ray_session, tiny_llm, zoo, tmp_path):
    model = shutil.copytree(zoo.model("llama"), tmp_path / "model")
    (model / "generation_config.json").write_text('{"top_k": 1, "temperature": 0.6, "max_new_tokens": 5}')
    theirs = byte_tokenizer()
    theirs.bos_token, theirs.add_bos_token = "</s>", True
    theirs.save_pretrained(model)
    plain = THEIRS.encode("Hi")
    with LLM(model, engine="cpu", generation_config="auto") as llm:
        (reply,) = llm.generate("Hi", add_special_tokens=False)
        assert (reply.prompt_token_ids, llm.generate("Hi")[0].prompt_token_ids) == (plain, [EOS, *plain])
        assert llm.chat([USER], add_special_tokens=True)[0].prompt_token_ids == [
            EOS,
            *llm.chat([USER])[0].prompt_token_ids,
        ]
        (request,) = Models(llm._engine, ["base"]).requests(ChatBody.parse({"messages": [USER], "temperature": 1}))
    assert reply.token_ids == tiny_llm.generate([plain], greedy(max_tokens=5))[0].token_ids
    assert (request.params.top_k, request.params.temperature, request.params.max_tokens) == (1, 1, 5)
    (model / "generation_config.json").write_text('{"top_p": 2}')
    with pytest.raises(ModelError, match=r"generation_config\.json: top_p must be"):
        sampling_defaults(model)

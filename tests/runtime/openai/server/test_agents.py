"""Tools, schemas and reasoning through OpenAI's client and LangChain."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from openai.types.responses import Response, ResponseStreamEvent

import tp_runtime
from tests.support import agent
from tests.support.agent import ANSWER, CALLS, QUESTION, RESULT, THOUGHT
from tests.support.models import byte_tokenizer
from tests.support.serving import KEY, running_server

USER = {"role": "user", "content": QUESTION}
FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
CHAT = {"model": "agent", "temperature": 0, "max_tokens": 80, "tools": [{"type": "function", "function": FUNCTION}]}
RESPONSE = {"model": "agent", "temperature": 0, "tools": [{"type": "function", "strict": False, **FUNCTION}]}


class Verdict(pydantic.BaseModel):
    """How it is."""

    mood: Literal["good", "bad"]
    sure: bool


@pytest.fixture(scope="module", autouse=True)
def _agent(tiny_llm, zoo):
    with agent.loaded(tiny_llm, zoo):
        yield


def functions(calls):
    return [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls]


def chat(server, streamed, **fields):
    if not streamed:
        return server.client.chat.completions.parse(**fields).choices[0]
    with server.client.chat.completions.stream(**fields) as stream:
        return stream.get_final_completion().choices[0]


def respond(server, streamed, **fields):
    if not streamed:
        return server.client.responses.parse(**fields)
    with server.client.responses.stream(**fields) as stream:
        return stream.get_final_response()


each_way = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@each_way
def test_a_round_of_calls_results_and_answer(server, streamed):
    class weather(pydantic.BaseModel):
        city: str

    fields = CHAT | {"tools": [openai.pydantic_function_tool(weather)]}  # which is strict
    choice = chat(server, streamed, messages=[USER], **fields)
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning) == ("tool_calls", THOUGHT) and not choice.message.content
    assert [call.function.parsed_arguments.city for call in calls] == ["Nîmes", "Oslo"] and calls[0].id != calls[1].id
    results = [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls]
    choice = chat(server, streamed, messages=[USER, choice.message, *results], **fields)
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", ANSWER, None)


def test_the_deltas_of_several_choices_add_up(server):
    chunks = server.client.chat.completions.create(messages=[USER], n=2, stream=True, **CHAT)
    choices = [chunk.choices[0] for chunk in chunks]
    for index in range(2):
        deltas = [choice.delta for choice in choices if choice.index == index]
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == THOUGHT
        assert functions(call.function for delta in deltas for call in delta.tool_calls or ()) == CALLS


def test_tool_choice_and_parallel_calls(server):
    def called(**fields):
        (choice,) = server.client.chat.completions.create(messages=[USER], **CHAT | fields).choices
        return functions(call.function for call in choice.message.tool_calls or ())

    assert called(parallel_tool_calls=False) == CALLS[:1] and called(tool_choice="none") == []
    tools = [*CHAT["tools"], openai.pydantic_function_tool(Verdict)]
    (function,) = called(tools=tools, tool_choice={"type": "function", "function": {"name": "Verdict"}})
    assert function["name"] == "Verdict" and Verdict(**function["arguments"])
    assert {function["name"] for function in called(tools=tools[1:], tool_choice="required")} == {"Verdict"}


@each_way
def test_a_schema_holds_after_the_reasoning(server, streamed):
    message = chat(server, streamed, model="agent", messages=[USER], temperature=0, response_format=Verdict).message
    assert message.reasoning == THOUGHT and isinstance(message.parsed, Verdict)
    assert isinstance(
        chat(server, streamed, model="dora", messages=[USER], response_format=Verdict).message.parsed, Verdict
    )


def test_vllms_structured_outputs(server):
    def complete(**constraint):
        extra = {"structured_outputs": constraint}
        return server.client.completions.create(model="lora", prompt="Hi", extra_body=extra).choices[0].text

    assert complete(choice=["yes", "no"]) in ("yes", "no") and complete(regex="[0-9]{3}").isdigit()
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        complete(json={"type": "array", "uniqueItems": True})


def test_a_plain_chat_is_split_only_if_asked(server, tiny_llm):
    def message(served, **fields):
        reply = served.http.post(
            "/v1/chat/completions", json={"model": "agent", "messages": [USER], "top_k": 1, **fields}
        )
        return reply.json()["choices"][0]["message"]

    whole = {"role": "assistant", "content": f"<think>{THOUGHT}</think>{ANSWER}", "refusal": None}
    split = whole | {"content": ANSWER, "reasoning": THOUGHT, "reasoning_content": THOUGHT}
    assert (message(server), message(server, reasoning_effort="low")) == (whole, split)
    assert message(server, include_reasoning=False) == whole | {"content": ANSWER}
    with running_server(tiny_llm, split_reasoning=True) as splitting:
        assert message(splitting) == split


@each_way
def test_a_round_through_the_responses_api(server, streamed):
    first = respond(server, streamed, input=QUESTION, **RESPONSE)
    thought, *calls = first.output
    assert (first.status, thought.content[0].text, functions(calls)) == ("completed", THOUGHT, CALLS)
    assert first.usage.output_tokens_details.reasoning_tokens == len(THOUGHT) < first.usage.output_tokens
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": RESULT} for call in calls]
    second = respond(server, streamed, input=[USER, *first.output, *results], **RESPONSE)
    assert second.output_text == ANSWER
    assert second.usage.input_tokens == first.usage.total_tokens + 2 * (len(f"<tool>{RESULT}") + 1) + len("<assistant>")
    assert isinstance(
        respond(server, streamed, model="agent", input=QUESTION, temperature=0, text_format=Verdict).output_parsed,
        Verdict,
    )


@pytest.mark.parametrize("fields", [RESPONSE, {"model": "agent", "temperature": 0, "max_output_tokens": 9}])
def test_responses_and_their_events_have_openais_types(server, fields):
    whole = Response.model_validate(server.http.post("/v1/responses", json={"input": QUESTION, **fields}).json())
    text = server.http.post("/v1/responses", json={"input": QUESTION, "stream": True, **fields}).text
    lines = [block.split("\ndata: ") for block in text.strip().split("\n\n")]
    events = [pydantic.TypeAdapter(ResponseStreamEvent).validate_json(data) for _, data in lines]
    assert [name for name, _ in lines] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{whole.status}" and (whole.status == "incomplete") == ("tools" not in fields)
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "rs_1"}]}, "input[0]"),
        ({"input": [USER | {"content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        ({"text": {"format": {"type": "json_schema", "name": "none"}}}, "text.format"),
        ({"text": {"format": {"type": "json_schema", "schema": []}}}, "text.format"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"model": "base", "tools": RESPONSE["tools"]}, "tools"),
    ],
)
def test_what_the_responses_api_refuses(server, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.responses.create(**{"model": "agent", "input": QUESTION} | fields)
    assert caught.value.param == param


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
@each_way
def test_langchain(server, responses, streamed):
    @tool
    def weather(city: str):
        """The forecast."""
        return RESULT

    model = ChatOpenAI(
        model="agent", base_url=f"{server.url}/v1", api_key=KEY, temperature=0, max_retries=0, streaming=streamed,
        use_responses_api=responses,
    )  # fmt: skip
    history = [HumanMessage(QUESTION)]
    called = model.bind_tools([weather]).invoke(history)
    assert [{"name": call["name"], "arguments": call["args"]} for call in called.tool_calls] == CALLS
    assert (
        model.bind_tools([weather]).invoke([*history, called, *map(weather.invoke, called.tool_calls)]).text == ANSWER
    )
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Verdict, method=method).invoke(QUESTION), Verdict)


def test_tokenising(server):
    theirs, post = byte_tokenizer(), lambda path, **body: server.http.post(path, json=body)
    tokens = post("/tokenize", prompt="Île</s>", return_token_strs=True).json()
    assert (tokens["tokens"], tokens["token_strs"]) == (theirs.encode("Île</s>"), theirs.tokenize("Île</s>"))
    assert post("/tokenize", prompt="a" * 600).json()["count"] == 600 > tokens["max_model_len"]
    ids = post("/tokenize", model="agent", messages=[USER], tools=CHAT["tools"]).json()["tokens"]
    assert post("/detokenize", model="agent", tokens=ids).json() == {
        "prompt": f"weather;<user>{QUESTION}</s><assistant>"
    }
    refused = post("/tokenize"), post("/detokenize", tokens=[2**40]), post("/tokenize", model="none", prompt="a")
    assert [reply.status_code for reply in refused] == [400, 400, 404]
    info = server.http.get("/tokenizer_info", params={"model": "agent"}).json()
    assert (info["eos_token"], info["chat_template"]) == ("</s>", agent.TEMPLATE)
    assert server.http.get("/version").json() == {"version": tp_runtime.__version__}

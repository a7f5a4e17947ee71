"""An adapter's regular expressions cannot stall the replies of others."""

import json
import shutil

import pytest

from tests.support import agent
from tests.support.templates import CLOCK, QUESTION
from tp_runtime import RequestError, SamplingParams
from tp_runtime.chat import patterns
from tp_runtime.chat.calls import CallReader

ENDLESS = r"(?:a|a|aa)+(?<=b)"  # it backtracks for years over `RUN`, and not at all over other text
RUN = "a" * 60
NAMED = {"transform": {"function": {"name": "get_time", "arguments": "{content}"}}}
TAGS = {"tag_pattern": r"(?P<key>\w)=(?P<value>\w*)"}
SLOW_TAGS = {"tag_pattern": f"(?P<key>{ENDLESS})"}
NESTED = {"value_parser": {"name": "xml-inline", "args": SLOW_TAGS}}


@pytest.fixture(autouse=True)
def _short_limit(monkeypatch):
    monkeypatch.setattr(patterns, "_MAX_SECONDS", 0.2)


@pytest.mark.parametrize(
    "fields",
    [
        {"open_pattern": ENDLESS},
        {"open": "<call>", "close_pattern": ENDLESS},
        {"open": "<call>", "content": "xml-inline", "content_args": SLOW_TAGS},
        {"open": "<call>", "content": "xml-inline", "content_args": TAGS | NESTED},
        {"open": "<call>", "content": "kv-lines", "content_args": {"kv_sep": "="} | NESTED},
    ],
)
def test_each_pattern_of_a_call_is_limited(fields):
    with pytest.raises(RequestError, match="too slow"):
        CallReader(fields | NAMED, [], patterns=patterns.TimedPatterns()).read(f"<call>k={RUN}")


def test_a_quick_pattern_reads_the_same_within_the_limit():
    field = {"open_pattern": "<c.ll>", "close": "</call>", "content": "xml-inline", "content_args": TAGS} | NAMED
    (call,), texts = CallReader(field, [], patterns=patterns.TimedPatterns()).read("So <call>k=v</call>.")
    assert (call["function"], texts) == ({"name": "get_time", "arguments": {"k": "v"}}, ["So ", "."])


def test_more_requests_buy_no_more_time(monkeypatch):
    monkeypatch.setattr(patterns, "_SHARE", 0)
    timed, timeouts = patterns.TimedPatterns(), []
    with pytest.raises(RequestError, match="too slow"):
        while True:
            timed.run(lambda seconds: timeouts.append(seconds) or sum(range(100_000)))
    assert timeouts == sorted(timeouts, reverse=True) and timeouts[0] == patterns._MAX_SECONDS


@pytest.mark.parametrize("where", ["anchor", "prefix", "reply"])
def test_a_slow_template_fails_its_own_request_alone(tiny_llm, zoo, tmp_path, where):
    folder = shutil.copytree(zoo.adapters("llama")["lora"], tmp_path / "slow")
    (tokenizer := agent.agent_tokenizer()).save_pretrained(folder)
    anchor = f"{ENDLESS}|<assistant>" if where == "anchor" else "<assistant>"
    fields = {"reasoning": {"open_pattern": "<think>" if where == "anchor" else ENDLESS}, "content": {}}
    fields["tool_calls"] = {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["response_template"] = {"start_anchor_pattern": anchor, "fields": fields}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    begun = {"role": "assistant", "content": "So" if where == "reply" else RUN}
    letter = tokenizer.convert_tokens_to_ids("a")
    params = SamplingParams(max_tokens=len(RUN) if where == "reply" else 1, logit_bias={letter: 100})
    tiny_llm.load_adapter("slow", folder)
    try:
        with pytest.raises(RequestError, match="response_template are too slow"):
            tiny_llm.chat([*QUESTION, begun], params, "slow", tools=[CLOCK], continue_final_message=True)
    finally:
        tiny_llm.unload_adapter("slow")
    assert set(tiny_llm.chat([*QUESTION, begun], params, "lora")[0].content) == {"a"}

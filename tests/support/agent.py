"""An adapter for the tiny Llama that has learnt one round with a tool by heart, so that it needs no grammar."""

import contextlib
import functools
import json

import tokenizers
import torch
from peft import LoraConfig, get_peft_model
from transformers import PreTrainedTokenizerFast

from tests.support.models import ALL, byte_tokenizer, load

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
QUESTION, THOUGHT, RESULT, ANSWER = "Weather?", "Ask.", "Sun", "It is fine."
CALLS = [{"name": "weather", "arguments": {"city": city}} for city in ("Nîmes", "Oslo")]
VERDICT = {"mood": "good", "sure": True}
_TOKENS = [
    "<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "', '", "arguments": {"', "weather",
    "city", "Verdict", "mood", "sure",
]  # fmt: skip


def agent_tokenizer():
    """Its own, with tokens that make its replies short."""
    saved = json.loads(byte_tokenizer().backend_tokenizer.to_str())
    del saved["added_tokens"][1:]  # all but the end token
    inner = tokenizers.Tokenizer.from_str(json.dumps(saved))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", chat_template=TEMPLATE)
    tokenizer.add_tokens(_TOKENS)
    return tokenizer


def _texts(tokenizer):
    """With and without tools. LangChain sends no reasoning back, so the answer is learnt after either history."""
    user, tools = {"role": "user", "content": QUESTION}, [{"function": {"name": "weather"}}]
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": call} for call in CALLS]}
    rest = [*[{"role": "tool", "content": RESULT}] * 2, {"role": "assistant", "content": ANSWER}]
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False)
    yield "", render([user, called | {"reasoning": THOUGHT}, *rest], tools)
    yield render([user, called], tools), render([user, called, *rest], tools)
    yield "", render([user, rest[-1] | {"reasoning": THOUGHT}])
    judged = {"role": "assistant", "tool_calls": [{"function": {"name": "Verdict", "arguments": VERDICT}}]}
    yield "", render([user, judged], [{"function": {"name": "Verdict"}}])


def write_agent(model, folder):
    torch.manual_seed(0)
    tokenizer = agent_tokenizer()
    texts = list(_texts(tokenizer))
    batch = tokenizer([text for _, text in texts]).input_ids
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, batch)), batch_first=True, padding_value=-100)
    labels = ids.clone()
    for row, (given, _) in zip(labels, texts, strict=True):
        row[: max(len(tokenizer.encode(given)), 2)] = -100
    adapted = get_peft_model(load(model), LoraConfig(r=32, lora_alpha=32, target_modules=[*ALL, "lm_head"]))
    optimizer = torch.optim.Adam([weight for weight in adapted.parameters() if weight.requires_grad], lr=5e-3)
    for _ in range(300):
        logits = adapted(ids.clamp(min=0)).logits[:, :-1].transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none")
        if losses.max() < 0.3:  # every token is the likeliest by far
            break
        losses.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    tokenizer.save_pretrained(folder)
    return folder


def trained(zoo):
    """Its folder. It is trained once."""
    folder = zoo.model("llama").with_name("llama-agent")
    return folder if folder.exists() else write_agent(zoo.model("llama"), folder)


@contextlib.contextmanager
def loaded(llm, zoo):
    """As "agent"."""
    llm.load_adapter("agent", folder := trained(zoo))
    try:
        yield folder
    finally:
        llm.unload_adapter("agent")

"""Special tokens count where text is matched or measured, and generated text omits them."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers, processors

from tests.support.models import EOS, byte_tokenizer
from tests.support.serving import running_server
from tp_runtime import Completion, SamplingParams
from tp_runtime.frontend.detokenizer import IncrementalDetokenizer
from tp_runtime.openai.protocol.logprobs import CompletionLogprobs
from tp_runtime.tokenizer import Tokenizer

THEIRS = byte_tokenizer()
PIECES = st.lists(st.sampled_from(["a", "b", "<", "/s", ">", "</s>"]), min_size=1, max_size=8)


def saved(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return saved(THEIRS, tmp_path_factory.mktemp("tokenizer"))


@settings(max_examples=80, derandomize=True, database=None, deadline=None)
@given(pieces=PIECES, data=st.data())
def test_a_stop_string_ends_on_the_token_at_which_transformers_stops(ours, pieces, data):
    ids = [token for piece in pieces for token in THEIRS.encode(piece)]
    source = THEIRS.decode(ids, skip_special_tokens=data.draw(st.booleans())) or "a"
    start = data.draw(st.integers(0, len(source) - 1))
    stop = source[start : start + data.draw(st.integers(1, 6))]
    criterion = transformers.StopStringCriteria(THEIRS, [stop])
    ends = [count for count in range(1, len(ids) + 1) if criterion(torch.tensor([ids[:count]]), None)]
    detokenizer, text, count = IncrementalDetokenizer(ours, ours.encode("x"), [stop]), "", 0
    while count < len(ids) and not detokenizer.stopped:
        count += 1
        text += detokenizer.push(ids[count - 1 : count], count == len(ids))
    assert (detokenizer.stopped, count) == (bool(ends), min(ends, default=len(ids)))
    cut = THEIRS.decode(ids).find(stop) if ends else len(THEIRS.decode(ids))
    before = [token for index, token in enumerate(ids) if len(THEIRS.decode(ids[:index])) < cut]
    assert text == THEIRS.decode(before, skip_special_tokens=True)


def test_a_special_token_stops_a_request_as_a_stop_string(tiny_llm):
    params = SamplingParams(max_tokens=6, temperature=0, logit_bias={EOS: 100}, ignore_eos=True, stop="</s></s>")
    (output,) = tiny_llm.generate("a", params)
    assert (output.token_ids, output.text, output.finish_reason) == ([EOS, EOS], "", "stop")


def test_an_end_token_may_complete_a_stop_string(tiny_llm):
    (x,) = THEIRS.encode("x")
    x_then_eos = dict(temperature=0, logit_bias={x: 100, EOS: 60}, repetition_penalty=100)
    plain, stopped = tiny_llm.generate(["a"] * 2, [SamplingParams(**x_then_eos, stop=stop) for stop in (None, "x</s>")])
    assert plain.token_ids == stopped.token_ids == [x, EOS]
    assert (plain.text, stopped.text) == ("x", "")


def test_echoed_offsets_point_at_their_tokens_for_text_and_for_ids(tiny_llm):
    prompt, (x,) = "a</s>b</s>", THEIRS.encode("x")
    request = dict(model="base", echo=True, logprobs=0, max_tokens=2, logit_bias={str(x): 100})
    with running_server(tiny_llm) as server:
        for given_as in (prompt, THEIRS.encode(prompt)):
            (choice,) = server.client.completions.create(prompt=given_as, **request).choices
            assert choice.text == prompt + "xx"
            assert choice.logprobs.tokens == ["a", "</s>", "b", "</s>", "x", "x"]
            assert choice.logprobs.text_offset == [0, 1, 5, 6, 10, 11]


def test_offsets_skip_what_the_text_does_not_show(tmp_path):
    """The tokenizer adds a special token at each end and composes an accent, and the output has a special token."""
    theirs = byte_tokenizer()
    theirs.backend_tokenizer.normalizer = normalizers.NFC()
    theirs.backend_tokenizer.post_processor = processors.Sequence([
        processors.ByteLevel(trim_offsets=True),
        processors.TemplateProcessing("</s> $A </s>", special_tokens=[("</s>", EOS)]),
    ])  # fmt: skip
    ours, text = saved(theirs, tmp_path), "a e\u0301</s>b"
    prompt, ids = ours.encode(text), ours.encode("x</s>y", special=False)
    output = Completion(
        text="xy", token_ids=ids, finish_reason="length", logprobs=[0.0] * 3, top_logprobs=None,
        prompt_token_ids=prompt, prompt_logprobs=[0.0] * (len(prompt) - 1),
    )  # fmt: skip
    table = CompletionLogprobs(ours, prompt)(output, text, was_text=True)
    assert list(zip(table["tokens"], table["text_offset"], strict=True)) == [
        ("</s>", 0), ("a", 0), (" ", 1), ("bytes:\\xc3", 2), ("bytes:\\xa9", 2), ("</s>", 4), ("b", 8), ("</s>", 9),
        ("x", 9), ("</s>", 10), ("y", 10),
    ]  # fmt: skip

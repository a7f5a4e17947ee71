"""`generate`, `score`, `chat`, `stream` and `AsyncLLM`, and what bad requests get."""

import asyncio
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support.models import EOS, byte_tokenizer, random_prompts, token_logprobs
from tests.support.serving import as_async, wait_until
from tp_runtime import RequestError, SamplingParams, UnknownAdapterError

TOKENIZER = byte_tokenizer()
GREEDY = SamplingParams(max_tokens=8, temperature=0)
LONG = SamplingParams(max_tokens=500, ignore_eos=True)
CONVERSATION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi ☃"}]


def drawing_from(characters, **settings):
    """Settings under which a random model's answer is made of these characters' bytes."""
    bias = dict.fromkeys(TOKENIZER.encode(characters), 100)
    return SamplingParams(max_tokens=40, seed=3, temperature=3, logit_bias=bias, **settings)


def scheduler_of(llm):
    return llm._engine.core_client.cores[0].scheduler


def assert_cancelled(llm, request):
    wait_until(lambda: not scheduler_of(llm).running)
    assert request.is_finished and request.num_tokens < request.max_num_tokens
    assert scheduler_of(llm).kv_cache_manager.num_free_blocks == scheduler_of(llm).kv_cache_manager.num_blocks


def test_prompts_may_be_text_lists_or_arrays(tiny_llm):
    ids = TOKENIZER.encode("Héllo")
    forms = ["Héllo", ["Héllo"], ids, [ids], (tuple(ids),), np.array(ids), torch.tensor([ids]), [np.array(ids)]]
    answers = [tiny_llm.generate(form, SamplingParams(max_tokens=2, temperature=0)) for form in forms]
    assert all(one.prompt_token_ids == ids and one.token_ids == answers[0][0].token_ids for (one,) in answers)
    assert tiny_llm.generate([]) == []


def test_stop_strings_cut_the_text_even_across_tokens(tiny_llm):
    (whole,) = tiny_llm.generate("x", drawing_from("abcd"))
    stop = whole.text[20:23]
    at = whole.text.find(stop)
    cut, listed, never = tiny_llm.generate(["x"] * 3, [drawing_from("abcd", stop=s) for s in (stop, ["z", stop], "z")])
    assert (cut.text, cut.token_ids, cut.finish_reason) == (whole.text[:at], whole.token_ids[: at + 3], "stop")
    assert (listed.text, never.text, never.finish_reason) == (cut.text, whole.text, "length")
    assert "".join(part.text for part in tiny_llm.stream("x", drawing_from("abcd", stop=stop))) == cut.text


def test_stop_tokens_and_the_end_of_text_end_the_answer_and_add_no_text(tiny_llm):
    (whole,) = tiny_llm.generate("x", drawing_from("abcd"))
    last = max(map(whole.token_ids.index, set(whole.token_ids)))
    (cut,) = tiny_llm.generate("x", drawing_from("abcd", stop_token_ids=[whole.token_ids[last]]))
    assert (cut.text, cut.token_ids, cut.finish_reason) == (whole.text[:last], whole.token_ids[: last + 1], "stop")
    ending = SamplingParams(max_tokens=3, logit_bias={EOS: 100})
    ended, ignored = tiny_llm.generate(["x"] * 2, [ending, dataclasses.replace(ending, ignore_eos=True)])
    assert (ended.text, ended.token_ids, ended.finish_reason) == ("", [EOS], "stop")
    assert (ignored.text, ignored.token_ids, ignored.finish_reason) == ("", [EOS] * 3, "length")


def test_an_answer_ends_at_the_end_of_the_context(tiny_llm):
    params = [SamplingParams(max_tokens=limit, ignore_eos=True) for limit in (None, 100)]
    answers = tiny_llm.generate(random_prompts([509, 511]), params)
    assert [(len(answer.token_ids), answer.finish_reason) for answer in answers] == [(3, "length"), (1, "length")]


def test_score_matches_peft_from_one_token_to_the_whole_context(tiny_llm, zoo):
    prompts, names = random_prompts([1, 2, 49, 512]), ["lora", None, "partial", "dora"]
    for prompt, name, ours in zip(prompts, names, tiny_llm.score(prompts, names), strict=True):
        assert ours == pytest.approx(token_logprobs(zoo.reference("llama", name), prompt).tolist(), abs=1e-3)


def test_chat_sends_what_transformers_renders(tiny_llm):
    ids = TOKENIZER.apply_chat_template(CONVERSATION, add_generation_prompt=True, return_dict=False)
    (one,), (expected,) = tiny_llm.chat(CONVERSATION, GREEDY, "dora"), tiny_llm.generate(ids, GREEDY, "dora")
    assert (one.prompt_token_ids, one.text) == (ids, expected.text)
    base, adapted = tiny_llm.chat([CONVERSATION] * 2, GREEDY, [None, "dora"])
    assert base.token_ids != adapted.token_ids == one.token_ids


def test_a_stream_adds_up_to_the_whole_answer(tiny_llm):
    params = drawing_from("é", logprobs=2, prompt_logprobs=0)
    (whole,), parts = tiny_llm.generate("xy", params, "lora"), list(tiny_llm.stream("xy", params, "lora"))
    assert "é" in whole.text == "".join(part.text for part in parts) == TOKENIZER.decode(whole.token_ids)
    assert [token for part in parts for token in part.token_ids] == whole.token_ids
    assert [value for part in parts for value in part.logprobs] == pytest.approx(whole.logprobs, abs=1e-4)
    assert [list(top) for part in parts for top in part.top_logprobs] == list(map(list, whole.top_logprobs))
    assert parts[0].prompt_logprobs == pytest.approx(whole.prompt_logprobs, abs=1e-4)
    assert [part.finish_reason for part in parts] == [None] * 39 + ["length"]


def test_closing_a_stream_cancels_its_request(tiny_llm):
    stream = tiny_llm.stream("x", LONG, "dora")
    next(stream)
    (request,) = scheduler_of(tiny_llm).running
    stream.close()
    assert_cancelled(tiny_llm, request)


def test_threads_get_their_own_answers(tiny_llm):
    prompts = random_prompts([3, 9, 27, 81])
    with ThreadPoolExecutor(4) as pool:
        apart = list(pool.map(lambda prompt: tiny_llm.generate(prompt, GREEDY)[0].token_ids, prompts))
    assert apart == [answer.token_ids for answer in tiny_llm.generate(prompts, GREEDY)]


def test_async_calls_run_together_and_agree_with_blocking_ones(tiny_llm):
    async def run(llm):
        async def streamed():
            return "".join([part.text async for part in llm.stream("Hi", GREEDY, "lora")])

        with pytest.raises(UnknownAdapterError):
            await llm.generate("Hi", GREEDY, "nobody")
        with pytest.raises(RequestError, match="empty"):
            await anext(llm.stream(""))
        calls = llm.generate("Hi", GREEDY, "lora"), llm.chat(CONVERSATION, GREEDY), llm.score("Hi", "dora"), streamed()
        return await asyncio.gather(*calls)

    (generated,), (chatted,), (scores,), streamed = asyncio.run(run(as_async(tiny_llm)))
    assert generated.text == streamed == tiny_llm.generate("Hi", GREEDY, "lora")[0].text
    assert chatted.token_ids == tiny_llm.chat(CONVERSATION, GREEDY)[0].token_ids
    assert scores == pytest.approx(tiny_llm.score("Hi", "dora")[0], abs=1e-4)


def test_a_cancelled_task_ends_its_request(tiny_llm):
    async def run(llm):
        task = asyncio.create_task(llm.generate("x", LONG))
        (request,) = await asyncio.to_thread(wait_until, lambda: scheduler_of(tiny_llm).running)
        task.cancel()
        await asyncio.wait([task])
        return request

    assert_cancelled(tiny_llm, asyncio.run(run(as_async(tiny_llm))))


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda llm: llm.generate(""), RequestError, "empty"),
        (lambda llm: llm.generate([[1], []]), RequestError, "prompt 1: .*empty"),
        (lambda llm: llm.generate([1] * 512), RequestError, "512 tokens.*max_model_len=512"),
        (lambda llm: llm.score([1] * 513), RequestError, "513 tokens"),
        (lambda llm: llm.generate("x" * 10**7), RequestError, "10000000 characters"),
        (lambda llm: llm.generate([1, 301]), RequestError, "301.*out of range"),
        (lambda llm: llm.stream([-1]), RequestError, "-1.*out of range"),
        (lambda llm: llm.generate([[1.0]]), RequestError, "string or a list of token ids"),
        (lambda llm: llm.generate(None), RequestError, "prompts must be"),
        (lambda llm: llm.generate("\ud800"), RequestError, "Unicode"),
        (lambda llm: llm.generate("x", SamplingParams(logit_bias={301: 1})), RequestError, "logit_bias.*301"),
        (lambda llm: llm.generate("x", SamplingParams(stop_token_ids=[301])), RequestError, "stop_token_ids.*301"),
        (lambda llm: llm.generate("x", {"max_tokens": 1}), RequestError, "expected SamplingParams"),
        (lambda llm: llm.generate(["x", "y"], GREEDY, ["lora"]), RequestError, "1 entries for 2 prompts"),
        (lambda llm: llm.generate(["x", "y"], LONG, ["lora", "nobody"]), UnknownAdapterError, "nobody"),
        (lambda llm: llm.chat(CONVERSATION, GREEDY, "nobody"), UnknownAdapterError, "nobody"),
        (lambda llm: llm.chat([{"role": "user"}]), RequestError, "role and content"),
        (lambda llm: llm.chat("Hi"), RequestError, "role and content"),
    ],
)
def test_a_bad_request_names_its_fault_and_the_runtime_stays_usable(tiny_llm, call, error, words):
    with pytest.raises(error, match=words):
        call(tiny_llm)
    assert len(tiny_llm.generate("x", SamplingParams(max_tokens=1))[0].token_ids) == 1
    assert not scheduler_of(tiny_llm).unfinished_requests()


@pytest.mark.parametrize(
    "field, value",
    [
        ("max_tokens", 0), ("max_tokens", 1.5), ("temperature", -1), ("temperature", float("nan")), ("top_p", 0),
        ("top_k", -2), ("seed", "1"), ("stop", ""), ("stop", [1]), ("stop", 0), ("stop_token_ids", "ab"),
        ("logprobs", 101), ("presence_penalty", 3), ("repetition_penalty", 0), ("logit_bias", {"1": 1}),
    ],
)  # fmt: skip
def test_bad_sampling_parameters_are_named(field, value):
    with pytest.raises(RequestError, match=f"^{field} must be"):
        SamplingParams(**{field: value})


def test_sampling_parameters_do_not_follow_later_changes_to_their_lists():
    stop, ids, bias = ["a"], [1], {1: 1.0}
    params = SamplingParams(stop=stop, stop_token_ids=ids, logit_bias=bias)
    stop.append(""), ids.append(-1), bias.update({10**9: 1.0})
    assert (list(params.stop), list(params.stop_token_ids), params.logit_bias) == (["a"], [1], {1: 1.0})

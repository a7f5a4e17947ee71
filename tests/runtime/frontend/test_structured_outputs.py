"""Whatever a random model would like to say, every finished answer is one that its grammar allows."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import llguidance
import pydantic
import pytest

from tests.support import models
from tests.support.faults import PHASES, sabotage, strike
from tp_runtime import LLM, RequestError, SamplingParams, StructuredOutputsParams, grammar

ADAPTERS = [None, *models.ADAPTERS]


def constrained(max_tokens=120, **given):
    kinds = {kind: given.pop(kind) for kind in ("json", "regex", "choice", "grammar", "json_object") if kind in given}
    return SamplingParams(max_tokens=max_tokens, structured_outputs=StructuredOutputsParams(**kinds), **given)


def random_schema(generator, depth=2):
    def inner():
        return random_schema(generator, depth - 1)

    leaves = [
        lambda: {"type": "string", "minLength": generator.randrange(3), "maxLength": generator.randint(2, 4)},
        lambda: {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
        lambda: {"type": "string", "format": "ipv4"},
        lambda: {"type": "integer", "minimum": generator.randint(-30, 0), "exclusiveMaximum": generator.randint(1, 99)},
        lambda: {"type": "integer", "multipleOf": 3, "minimum": 1, "maximum": 50},
        lambda: {"type": ["boolean", "null"]},
        lambda: {"enum": ['é"\\', 1.5, None, [1]]},
    ]
    branches = [
        lambda: {"type": "array", "items": inner(), "minItems": generator.randrange(2), "maxItems": 3},
        lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": False},
        lambda: {"anyOf": [inner(), inner()]},
        lambda: {
            "type": "object",
            "properties": {name: inner() for name in ("a", "ü", "minProperties")},
            "required": generator.sample(["a", "ü"], generator.randrange(3)),
            "additionalProperties": False,
        },
    ]
    return generator.choice(branches if depth and generator.random() < 0.8 else leaves)()


def test_every_finished_answer_is_valid_under_its_schema(tiny_llm):
    generator = random.Random(0)
    schemas = [random_schema(generator) for _ in range(60)]
    params = [
        constrained(json=schema, seed=seed, temperature=generator.choice([0, 1, 2]), top_k=generator.choice([0, 5]))
        for seed, schema in enumerate(schemas)
    ]
    answers = tiny_llm.generate(models.random_prompts([5] * 60), params, [ADAPTERS[i % 4] for i in range(60)])
    assert sum(answer.finish_reason == "stop" for answer in answers) > 50
    for schema, answer in zip(schemas, answers, strict=True):
        between_strings = re.sub(r'"(\\.|[^"\\])*("|\\?$)', "x", answer.text)
        assert not re.search(r"  |[\n\r\t]", between_strings)
        if answer.finish_reason == "stop":
            jsonschema.validate(json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker(["ipv4"]))


@pytest.mark.parametrize("keyword", ["properties", "patternProperties"])
def test_a_key_cannot_evade_its_schema_by_an_escape(tiny_llm, keyword):
    tokenizer = tiny_llm._engine.tokenizer
    params = StructuredOutputsParams(json={"type": "array", "items": {keyword: {"a": {"type": "null"}}}})

    def allowed(text):
        matcher = grammar.compile_grammar(params, tokenizer, frozenset(), 1).matchers[0].deep_copy()
        return matcher.consume_tokens(tokenizer.encode(text, special=False)) and matcher.is_accepting()

    assert allowed(r'[{"a":null,"b\n":"é\"\\"}]') and not allowed('[{"a":1}]') and not allowed(r'[{"\u0061":1}]')


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


@pytest.mark.parametrize(
    ("given", "holds"),
    [
        ({"json": Home}, Home.model_validate_json),
        ({"json": '\ufeff{"const": {"a": 1}}\r\n'}, lambda text: json.loads(text) == {"a": 1}),
        ({"json_object": True, "logit_bias": {92: 100}}, lambda text: isinstance(json.loads(text), dict)),
        ({"regex": r"\d{2}/[é😀]"}, re.compile("[0-9]{2}/[é😀]").fullmatch),
        ({"choice": ["yes", 'n"o', "😀"], "ignore_eos": True}, {"yes", 'n"o', "😀"}.__contains__),
        ({"grammar": 'start: "(" start ")" | "x"'}, lambda text: text.count("(") == text.count(")") and "x" in text),
        ({"grammar": 'root ::= [a-c] "!"\r\n'}, re.compile("[a-c]!").fullmatch),
        ({"regex": "a{1,3}", "min_tokens": 9}, "aaa".__eq__),
    ],
)
def test_each_kind_of_constraint(tiny_llm, given, holds):
    for sample in tiny_llm.generate("go", constrained(n=3, seed=0, **given), "dora")[0].outputs:
        assert sample.finish_reason == "stop" and holds(sample.text)


def test_greedy_takes_pefts_likeliest_allowed_token_and_reports_its_own_logprob(tiny_llm, zoo):
    prompt, digits = [3, 1, 4], models.byte_tokenizer().encode("0123456789")
    free = SamplingParams(temperature=0, max_tokens=6)
    ours, beside = tiny_llm.generate([prompt] * 2, [constrained(6, regex="[0-9]+!", temperature=0), free], "dora")
    logprobs = models.all_logprobs(zoo.reference("llama", "dora"), prompt + ours.token_ids)[len(prompt) - 1 :]
    for position, (token, logprob) in enumerate(zip(ours.token_ids, ours.logprobs, strict=True)):
        if token in digits:
            assert token == digits[logprobs[position, digits].argmax()]
        assert logprob == pytest.approx(logprobs[position, token].item(), abs=1e-3)
    assert beside.token_ids == tiny_llm.generate(prompt, free, "dora")[0].token_ids


def test_answers_are_the_same_after_preemption_and_a_killed_rank(tiny_llm, zoo):
    prompts = models.random_prompts([55, 60, 58], seed=5)
    params = [constrained(40, regex=r"([a-f]{2}[0-9];){6}", seed=seed) for seed in range(3)]
    expected = [answer.text for answer in tiny_llm.generate(prompts, params, "lora")]
    assert len(set(expected)) == 3
    with LLM(zoo.model("llama"), 2, engine="cpu", num_gpu_blocks_override=4, max_model_len=128) as llm:
        llm.load_adapter("lora", zoo.adapters("llama")["lora"])
        assert [answer.text for answer in llm.generate(prompts, params, "lora")] == expected
        assert llm._engine.core_client.cores[0].stats().num_preemptions
        steps = iter(range(1000))
        with sabotage(lambda command: PHASES["decode"](command) and next(steps) == 2, lambda: strike(llm, 1)) as seen:
            assert [answer.text for answer in llm.generate(prompts, params, "lora")] == expected
        assert seen


def test_a_grammar_follows_the_adapters_own_tokenizer(tiny_llm, zoo, tmp_path):
    folder = models.write_adapter(zoo.model("llama"), tmp_path / "own", r=2, target_modules=["q_proj"])
    models.byte_tokenizer().save_pretrained(folder)
    settings = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = settings["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    tiny_llm.load_adapter("own", folder)
    try:
        own, base = tiny_llm.generate([[1]] * 2, constrained(choice=["a"]), ["own", None])
    finally:
        tiny_llm.unload_adapter("own")
    assert own.text == base.text == "a"
    assert (own.token_ids[0], base.token_ids[0]) == (vocabulary["a"], vocabulary["b"])


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json": {"properties": {"a": {"type": "string", "format": "colour"}}}}, "format: colour"),
        ({"json": {"oneOf": [{"type": "string"}, {"minLength": 1}]}}, "oneOf"),
        ({"json": {"items": {"minProperties": 2}}}, "minProperties"),
        ({"json": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "minimum"),
        ({"json": {"allOf": [{"anyOf": [{"required": [f"{i}{j}"]} for j in "abcd"]} for i in range(14)]}}, "too large"),
        ({"json": "{"}, "json must be a JSON schema"),
        ({"json": int}, "json must be a JSON schema"),
        ({"json": [1]}, "json must be a JSON schema"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "a" * 600_000}, "the limit is 524288"),
        ({"regex": "\ud800"}, "regex must be"),
        ({"choice": "yes"}, "choice must be a list"),
        ({"choice": []}, "choice must be a list"),
        ({"grammar": "words"}, "neither Lark"),
        ({"grammar": "start: other"}, "other"),
        ({"regex": "a", "choice": ["a"]}, "exactly one of .*, not regex and choice"),
        ({"json_object": False}, "exactly one of"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(tiny_llm, given, named):
    with pytest.raises(RequestError, match=named):
        tiny_llm.generate("go", constrained(**given))


def test_min_tokens_holds_back_every_stop_token(tiny_llm):
    params = SamplingParams(temperature=0, min_tokens=3, stop_token_ids=[7], logit_bias={7: 90, models.EOS: 100})
    (answer,) = tiny_llm.generate([1, 2], params)
    assert answer.token_ids[3:] == [models.EOS] and 7 not in answer.token_ids


def test_a_min_p_of_1_leaves_the_likeliest_token(tiny_llm):
    greedy, sampled = tiny_llm.generate([[1, 2]] * 2, [SamplingParams(temperature=0), SamplingParams(min_p=1)])
    assert sampled.token_ids == greedy.token_ids


def test_a_grammar_that_becomes_too_complex_fails_its_request_alone(tiny_llm, monkeypatch):
    params = constrained(200, regex="[a-c]{150}x", seed=0)
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(grammar, "_LIMITS", llguidance.LLParserLimits(max_lexer_states=100))
        beside = pool.submit(tiny_llm.generate, "go", SamplingParams(max_tokens=120, ignore_eos=True))
        with pytest.raises(RequestError, match="could not be enforced"):
            tiny_llm.generate("go", params)
    assert len(beside.result()[0].token_ids) == 120
    assert all(len(answer.text) == 151 for answer in tiny_llm.generate(["go"] * grammar.LEXERS, params))

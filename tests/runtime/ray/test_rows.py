import json

import numpy
import pyarrow as pa
import pytest
from ray.data.block import BlockAccessor

from tp_runtime import ConfigError, RequestError, SamplingParams
from tp_runtime.ray.rows import Row, check_columns, read_rows, with_answers

USER = {"role": "user", "content": "Hi"}


def parsed(table):
    return [Row.parse(cells) for cells in read_rows(table)]


def test_rows_come_back_as_they_were_written_though_arrow_merges_their_fields():
    tools = [[{"name": name, "parameters": {"properties": {name: {"type": "string"}}}}] for name in "ab"]
    chats = [[USER], [USER | {"name": "Ann"}]]
    rows = parsed(pa.table({"messages": chats, "tools": tools}))
    assert ([row.messages for row in rows], [row.tools for row in rows]) == (chats, tools)


def test_token_ids_may_be_a_tensor_column():
    table = BlockAccessor.batch_to_block({"prompt": numpy.array([[1, 2], [3, 4]])})
    assert [row.prompt for row in parsed(table)] == [[1, 2], [3, 4]]


def test_a_rows_parameters_replace_only_those_that_it_gives():
    text = json.dumps({"seed": 3, "max_tokens": None, "logit_bias": {"7": 1}})
    params = Row.parse({"prompt": "a", "sampling_params": text}).params(SamplingParams(top_k=5))
    assert params == SamplingParams(top_k=5, seed=3, max_tokens=None, logit_bias={7: 1})


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        (dict(prompt="a", messages=[USER]), "either a prompt or messages"),
        (dict(prompt="a", tools=[]), "tools goes with messages"),
        (dict(messages="[{"), "messages is not valid JSON"),
        (dict(prompt="a", sampling_params={"heat": 1}), "fields of SamplingParams.*heat"),
        (dict(prompt="a", sampling_params=3), "fields of SamplingParams"),
    ],
)
def test_a_bad_row_is_a_request_error(cells, problem):
    with pytest.raises(RequestError, match=problem):
        Row.parse(cells).params(SamplingParams())


def test_a_block_of_errors_has_the_schema_of_a_block_of_answers(tiny_llm):
    block = pa.table({"prompt": ["Hi"]})
    answered = with_answers(block, tiny_llm.generate("Hi", SamplingParams(max_tokens=2, prompt_logprobs=2, n=2)))
    assert answered.schema == with_answers(block, [RequestError("bad")]).schema
    assert answered.select(["prompt", "sample_index"]).to_pydict() == {"prompt": ["Hi", "Hi"], "sample_index": [0, 1]}
    with pytest.raises(ConfigError, match="rename or drop them: generated_text"):
        check_columns(answered)

"""The columns that the Ray Data stage reads, and those that it adds."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tp_plugins.errors import ConfigError, RequestError
from tp_runtime.sampling_params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from tp_runtime.outputs import Completion

_CHAT_ONLY = ("tools", "tool_choice", "chat_template_kwargs")
_NESTED = ("messages", "sampling_params", *_CHAT_ONLY)  # these may be JSON text, since Arrow has one type a column

_IDS, _LOGPROBS = pa.list_(pa.int64()), pa.list_(pa.float64())
_TOP_LOGPROBS = pa.list_(pa.list_(pa.struct({"token_id": pa.int64(), "logprob": pa.float64()})))
_FUNCTION = pa.struct({"name": pa.string(), "arguments": pa.string()})
# The types are fixed, so that a block of nothing but errors has the same schema as the others.
_ANSWER = pa.schema(
    {
        "generated_text": pa.string(),
        "generated_tokens": _IDS,
        "finish_reason": pa.string(),
        "logprobs": _LOGPROBS,
        "top_logprobs": _TOP_LOGPROBS,
        "prompt_token_ids": _IDS,
        "prompt_logprobs": _LOGPROBS,
        "prompt_top_logprobs": _TOP_LOGPROBS,
        "generated_content": pa.string(),
        "generated_reasoning": pa.string(),
        "generated_tool_calls": pa.list_(pa.struct({"id": pa.string(), "type": pa.string(), "function": _FUNCTION})),
        "sample_index": pa.int64(),
        "error": pa.string(),
    }
)


@dataclasses.dataclass(frozen=True)
class Row:
    prompt: Any = None
    messages: Any = None
    adapter: Any = None
    sampling_params: Any = None
    tools: Any = None
    tool_choice: Any = "auto"
    chat_template_kwargs: Any = None

    @classmethod
    def parse(cls, cells: dict[str, Any]) -> Row:
        given = _without_nulls(cells)
        if ("prompt" in given) == ("messages" in given):
            raise RequestError("a row needs either a prompt or messages")
        if "prompt" in given and (names := [name for name in _CHAT_ONLY if name in given]):
            raise RequestError(f"{names[0]} goes with messages, not with a prompt")
        for name in _NESTED:
            if isinstance(text := given.get(name), str) and text.lstrip().startswith(("[", "{")):
                try:
                    given[name] = json.loads(text)
                except (ValueError, RecursionError) as error:
                    raise RequestError(f"{name} is not valid JSON: {error}") from None
        return cls(**given)

    def params(self, defaults: SamplingParams) -> SamplingParams:
        if self.sampling_params is None:
            return defaults
        try:
            changes = {**self.sampling_params}
            if changes.get("structured_outputs") is not None:
                changes["structured_outputs"] = StructuredOutputsParams(**changes["structured_outputs"])
            if isinstance(bias := changes.get("logit_bias"), dict):
                changes["logit_bias"] = {int(token): value for token, value in bias.items()}
            return dataclasses.replace(defaults, **changes)
        except RequestError:
            raise
        except (TypeError, ValueError) as error:
            raise RequestError(f"sampling_params must hold fields of SamplingParams: {error}") from None


def check_columns(batch: pa.Table) -> None:
    if taken := [name for name in _ANSWER.names if name in batch.column_names]:
        raise ConfigError(f"the dataset has columns that the stage adds; rename or drop them: {', '.join(taken)}")


def read_rows(batch: pa.Table) -> list[dict[str, Any]]:
    """Other columns, which may be large, stay in Arrow."""
    names = [field.name for field in dataclasses.fields(Row) if field.name in batch.column_names]
    columns = {name: batch[name].to_pylist() for name in names}
    return [{name: column[index] for name, column in columns.items()} for index in range(len(batch))]


def with_answers(batch: pa.Table, answers: Sequence[Completion | Exception]) -> pa.Table:
    """A row for each sample, or one for an error."""
    each = [_cells(answer) for answer in answers]
    if any(len(samples) > 1 for samples in each):
        batch = batch.take([index for index, samples in enumerate(each) for _ in samples])
    added = pa.Table.from_pylist([sample for samples in each for sample in samples], _ANSWER)
    for field, column in zip(_ANSWER, added.columns, strict=True):
        batch = batch.append_column(field, column)
    return batch


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct of a column the fields of all the others, as nulls."""
    if hasattr(value, "tolist"):  # a cell of one of Ray's tensor columns
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _cells(answer: Completion | Exception) -> list[dict[str, Any]]:
    if isinstance(answer, Exception):
        return [{"error": f"{type(answer).__name__}: {answer}".encode(errors="backslashreplace").decode()}]
    return [
        {
            "generated_text": sample.text,
            "generated_tokens": sample.token_ids,
            "finish_reason": sample.finish_reason,
            "logprobs": sample.logprobs,
            "top_logprobs": _pairs(sample.top_logprobs),
            "prompt_token_ids": sample.prompt_token_ids,
            "prompt_logprobs": sample.prompt_logprobs,
            "prompt_top_logprobs": _pairs(sample.prompt_top_logprobs),
            "generated_content": sample.content,
            "generated_reasoning": sample.reasoning,
            "generated_tool_calls": list(map(_with_json_arguments, sample.tool_calls)),
            "sample_index": index,
        }
        for index, sample in enumerate(answer.outputs)
    ]


def _pairs(positions: list[dict[int, float]] | None) -> list[list[tuple[int, float]]] | None:
    return None if positions is None else [list(top.items()) for top in positions]


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}

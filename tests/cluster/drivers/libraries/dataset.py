"""The Ray Data stage."""

import json
import signal

import pyarrow as pa
import ray
from scenario import facts, rank_pids, run_example, signal_all, wait_until_all_is_free

from tp_runtime import SamplingParams
from tp_runtime.ray.data import generate

ray.data.DataContext.get_current().enable_progress_bars = False

printed = dict(line.split(": ", 1) for line in run_example("ray_data"))
assert (printed["None"], printed["mine"]) == (repr(facts.hello["base"]), repr(facts.hello["dora"]))
assert "UnknownAdapterError: unknown adapter 'missing'" in printed["missing"]
wait_until_all_is_free()

ASK = [{"role": "user", "content": facts.question}]
LONG = 500
ROWS = {
    "long": dict(prompt="Hello", adapter="lora", sampling_params=dict(max_tokens=LONG, ignore_eos=True)),
    "dora": dict(prompt="Hello", adapter="dora"),
    "samples": dict(prompt="Hello", sampling_params=dict(n=2, logprobs=2)),
    "tools": dict(messages=ASK, adapter="agent", tools=json.dumps(facts.tools), sampling_params=dict(max_tokens=99)),
    "choice": dict(prompt="Hello", sampling_params=dict(structured_outputs=dict(choice=["yes", "no"]))),
    "empty": dict(prompt=""),
    "neither": dict(adapter="dora"),
    "hot": dict(prompt="Hello", sampling_params=dict(temperature=-1.0)),
}
COLUMNS = ["prompt", "messages", "adapter", "tools", "sampling_params"]
table = pa.Table.from_pylist([dict.fromkeys(COLUMNS) | row | {"id": name} for name, row in ROWS.items()])
blocks = ray.data.from_arrow([table.slice(start, 2) for start in range(0, len(table), 2)])
answered = generate(
    blocks, facts.model, SamplingParams(max_tokens=8, temperature=0), adapters=facts.adapters,
    tensor_parallel_size=2, engine="cpu", max_num_seqs=2,
)  # fmt: skip

rows = []
for batch in answered.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
    if not rows:
        assert "long" not in batch["id"].to_pylist(), "later blocks waited for the first"
        signal_all(rank_pids()[:1], signal.SIGKILL)
    rows += batch.to_pylist()
wait_until_all_is_free()

assert sorted((row["id"], row["sample_index"] or 0) for row in rows) == sorted(
    [("samples", 1), *((name, 0) for name in ROWS)]
)
by_id = {row["id"]: row for row in rows}
assert {name: row["error"] for name, row in by_id.items() if row["error"]} == {
    "empty": "RequestError: the prompt is empty",
    "neither": "RequestError: a row needs either a prompt or messages",
    "hot": "RequestError: temperature must be a number from 0 to 1000, not -1.0",
}
assert len(by_id["long"]["generated_tokens"]) == LONG
assert by_id["long"]["generated_text"].startswith(facts.hello["lora"].rstrip("\ufffd"))
assert (by_id["dora"]["generated_text"], by_id["samples"]["generated_text"]) == (
    facts.hello["dora"],
    facts.hello["base"],
)
assert [top[0]["token_id"] for top in by_id["samples"]["top_logprobs"]] == by_id["samples"]["generated_tokens"]
assert by_id["choice"]["generated_text"] in ("yes", "no")
called = [call["function"] for call in by_id["tools"]["generated_tool_calls"]]
assert [call | {"arguments": json.loads(call["arguments"])} for call in called] == facts.calls

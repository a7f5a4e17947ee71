"""A batch row names the adapter that was served, whatever happens to its folder."""

import json
import shutil

import pytest

from tests.support.batch_files import completion_line, read_rows, texts, write_lines
from tp_runtime import AdapterError, ConfigError
from tp_runtime.adapters.snapshot import Snapshot
from tp_runtime.openai.batch.identity import Identity
from tp_runtime.openai.batch.job import Job
from tp_runtime.openai.batch.output import Output
from tp_runtime.openai.batch.source import Source
from tp_runtime.options import Options


def retrain(tensors):
    for tensor in tensors.values():
        tensor *= 2


@pytest.fixture
def run(zoo, tmp_path):
    """Runs a job of three lines for the adapter `x`, having cut the output to `keep` rows."""
    output = tmp_path / "out.jsonl"

    def run(llm, adapters, keep=3, after_opening=lambda: None, **options):
        rows = output.read_bytes().splitlines(keepends=True) if output.exists() else []
        output.write_bytes(b"".join(rows[:keep]))
        source = Source(tmp_path / "in.jsonl")
        with Output(output, source, Identity(zoo.model("llama"), Options(**options), adapters)) as opened:
            after_opening()
            Job(llm, ["base"], source, opened).run()
        return read_rows(output)

    write_lines(tmp_path / "in.jsonl", [completion_line(name, "x", name) for name in "abc"])
    return run


@pytest.mark.parametrize("deleted", [False, True])
def test_rows_resume_only_with_the_weights_that_were_served(llm, edited, run, deleted):
    folder = edited()
    llm.load_adapter("x", folder)
    rows = run(llm, {"x": folder}, after_opening=lambda: shutil.rmtree(folder) if deleted else edited(change=retrain))
    assert texts(rows).keys() == set("abc")
    with pytest.raises(ConfigError, match="different adapter under the name 'x'"):
        run(llm, {"x": edited(change=retrain)}, keep=1)
    assert texts(run(llm, {"x": edited()}, keep=1)) == texts(rows)


def test_weights_that_change_between_the_check_of_the_output_and_their_load_stop_the_job(llm, edited, run, tmp_path):
    folder = edited()
    llm.load_adapter("x", folder)
    rows = run(llm, {"x": folder})
    with pytest.raises(ConfigError, match="the adapter 'x' changed while the job was running"):
        run(llm, {"x": folder}, 1, lambda: llm.load_adapter("x", edited(change=retrain), replace=True))
    assert read_rows(tmp_path / "out.jsonl") == rows[:1]


def test_an_adapter_in_adapter_dir_has_the_digest_that_it_has_by_name(cramped, edited, run):
    llm, tenants = cramped
    folder = edited(folder=tenants / "x")
    rows = run(llm, {}, adapter_dir=str(tenants))
    assert texts(run(llm, {"x": folder}, keep=1)) == texts(rows) != {}


def test_every_tokenizer_file_counts_except_in_rows_that_did_not_record_it(llm, edited, run, tmp_path):
    folder = edited()
    llm.load_adapter("x", folder)
    rows = run(llm, {"x": folder})
    (folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    llm.load_adapter("x", folder, replace=True)
    with pytest.raises(ConfigError, match="different tokenizer files or end tokens"):
        run(llm, {"x": folder})
    del rows[0]["tp_runtime"]["tokenizer"]
    (tmp_path / "out.jsonl").write_text(json.dumps(rows[0]) + "\n")
    assert texts(run(llm, {"x": folder})).keys() == set("abc")


def test_a_snapshot_has_no_digest_for_files_that_have_since_changed(edited):
    folder = edited()
    snapshot = Snapshot(folder)
    (folder / "trainer_log.txt").write_text("step 7")
    snapshot.check_unchanged()
    edited(lora_alpha=100)
    with pytest.raises(AdapterError, match="changed while they were being read"):
        snapshot.digests()

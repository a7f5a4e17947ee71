"""What an earlier release wrote must open in this one. Never rewrite v1/: a new format gets a folder beside it.

v1/ holds a random one-layer Llama, and what `quantize`, `build` and an interrupted `batch` made of it. The engine
folder keeps one of its plans.
"""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support.batch_files import read_rows
from tp_runtime import LLM
from tp_runtime.cli import app
from tp_runtime.loader.engine_folder import MANIFEST, open_model, options_for

STORED = Path(__file__).resolve().with_name("v1")


@pytest.mark.parametrize("name", ["fp8", "w4a8", "w4a8-g128"])
def test_a_quantised_checkpoint_scores_as_it_did(ray_session, name):
    recorded = json.loads((STORED / "scores.json").read_text())
    with LLM(STORED / name, engine="cpu") as llm:
        (scores,) = llm.score([recorded["prompt"]])
    assert scores == pytest.approx(recorded[name], abs=0.03)  # another CPU may round an activation the other way


def test_an_engine_folder_opens_with_its_options_and_plans(tmp_path):
    folder = shutil.copytree(STORED / "engine", tmp_path / "engine")
    manifest = json.loads((folder / MANIFEST).read_text())
    (folder / MANIFEST).write_text(json.dumps(manifest | {"model": str(STORED / "model")}))
    options = options_for(folder, None, {})
    assert (options.engine, options.dtype, options.max_num_batched_tokens) == ("tensorrt", "bfloat16", 64)
    checkpoint, (prebuilt,) = open_model(folder, options)
    assert checkpoint.folder == STORED / "model"
    assert prebuilt.plans == {path.stem: path.read_bytes() for path in folder.glob("rank0/*.engine")} != {}


def test_an_interrupted_batch_resumes(ray_session, tmp_path):
    output = Path(shutil.copy(STORED / "output.jsonl", tmp_path))
    arguments = ["batch", STORED / "model", "-i", STORED / "input.jsonl", "-o", output, "--engine", "cpu"]
    arguments += ["--served-model-name", "base", "--adapter", f"dora={STORED / 'adapter'}"]
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    assert output.read_bytes().startswith((STORED / "output.jsonl").read_bytes())
    assert sorted(row["custom_id"] for row in read_rows(output)) == ["adapted", "base", "refused", "unfinished"]

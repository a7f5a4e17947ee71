"""`tp-runtime build`, with real TensorRT plans, and what happens when its folder is opened."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from tests.support.local import LocalRank
from tests.support.plans import run_plans_on_the_cpu
from tp_plugins.batch import Sequences
from tp_runtime import LLM, ConfigError, ModelError
from tp_runtime.cli import app
from tp_runtime.loader.engine_folder import MANIFEST, open_model, options_for, write_folder
from tp_workers.backends import tensorrt
from tp_workers.backends.tensorrt import execution, lowering
from tp_workers.backends.tensorrt.library import PLUGIN_LAYERS
from tp_workers.backends.tensorrt.store import Store

SMALL = {"max_num_batched_tokens": 64, "dtype": "bfloat16"}


@pytest.fixture(scope="module")
def built(zoo, tmp_path_factory):
    output = tmp_path_factory.mktemp("built") / "engine"
    command = f"build {zoo.model('llama')} -tp 2 --engine tensorrt --output {output} --max-num-batched-tokens 64"
    assert CliRunner().invoke(app, command.split(), catch_exceptions=False).exit_code == 0
    return output


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built, tmp_path / "engine")


def edit(folder, change):
    manifest = json.loads((folder / MANIFEST).read_text())
    change(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest))


def plans_in(folder):
    return sorted(folder.glob("*/*.engine"))


@pytest.mark.skipif(PLUGIN_LAYERS, reason="plans hold whole layers")
def test_each_rank_has_a_plan_for_each_shape_of_gemm(built, zoo):
    manifest = json.loads((built / MANIFEST).read_text())
    assert (manifest["format_version"], manifest["model"]) == (1, str(zoo.model("llama")))
    assert [path.parent.name for path in plans_in(built)] == ["rank0"] * 5 + ["rank1"] * 5


@pytest.mark.skipif(PLUGIN_LAYERS, reason="building needs a GPU")
def test_plans_hold_no_weights_and_layers_share_them(tmp_path):
    shape = Path(__file__).parents[3] / "benchmarks/shapes/8b"
    write_folder(shape, {"load_format": "dummy"}, tmp_path)
    assert len(plans_in(tmp_path)) == 4 * 5 + 3  # a layer's four GEMMs and the head, by range of tokens
    assert sum(path.stat().st_size for path in plans_in(tmp_path)) < 4 << 20


def test_the_folder_supplies_the_model_and_the_options(built, zoo):
    options = options_for(built, None, {"max_loras": 3, "engine": "auto", "dtype": torch.float32})
    assert (options.tensor_parallel_size, options.engine, options.dtype) == (2, "tensorrt", "float32")
    assert (options.max_num_batched_tokens, options.max_loras) == (64, 3)
    checkpoint, prebuilt = open_model(built, options)
    assert checkpoint.folder == zoo.model("llama")
    assert sorted(data for own in prebuilt for data in own.plans.values()) == sorted(
        x.read_bytes() for x in plans_in(built)
    )


def test_a_manifest_that_an_editor_saved_is_read(folder):
    text = (folder / MANIFEST).read_text().replace("\n", "\r\n")
    (folder / MANIFEST).write_text(text, encoding="utf-8-sig")
    assert options_for(folder, None, {}).tensor_parallel_size == 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tensor_parallel_size": 1}, "tensor_parallel_size=2, not 1"),
        ({"tensor_parallel_size": 3}, "tensor_parallel_size=2, not 3"),
        ({"engine": "cpu"}, "engine='tensorrt', not 'cpu'"),
        ({"dtype": "float16"}, "dtype='float32', not 'float16'"),
        ({"quantization": "fp8"}, "quantization=None, not 'fp8'"),
    ],
)
def test_options_that_contradict_the_folder(built, given, message):
    with pytest.raises(ConfigError, match=message):
        LLM(built, **given)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: plans_in(folder)[-1].write_bytes(b"x"), r"rank1/\w+.engine is damaged: its SHA-256"),
        (lambda folder: plans_in(folder)[0].unlink(), r"cannot read the plan .*rank0"),
        (lambda folder: (folder / MANIFEST).unlink(), "has TensorRT plans but no engine_manifest.json"),
        (lambda folder: (folder / MANIFEST).write_text('{"format_version": 1, '), "not valid JSON"),
        (lambda folder: edit(folder, lambda m: m.update(format_version=2)), "format_version 2, but .* reads 1"),
        (lambda folder: edit(folder, lambda m: m.pop("toolchain")), "missing required field `toolchain`"),
        (lambda folder: edit(folder, lambda m: m["ranks"].pop()), "plans for 1 ranks, but .* tensor_parallel_size=2"),
        (lambda folder: edit(folder, lambda m: m["ranks"][0].update({"../plan": ""})), "is damaged"),
        (lambda folder: edit(folder, lambda m: m["options"].update(dtype="int3")), "is damaged: dtype='int3'"),
        (lambda folder: edit(folder, lambda m: m.update(model=f"{folder}/gone")), "takes its weights from .*gone"),
    ],
)  # fmt: skip
def test_a_damaged_folder(folder, damage, message):
    damage(folder)
    with pytest.raises(ModelError, match=message):
        LLM(folder)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_folder_does_not_fall_back_to_the_cpu(ray_session, built):
    with pytest.raises(ConfigError, match="cannot place 2 ranks with 1 GPU each"):
        LLM(built)


def test_building_again_replaces_the_plans_and_an_interrupted_build_spoils_nothing(folder, zoo, monkeypatch):
    before, build = plans_in(folder), lowering.build_plan
    (folder / "notes.txt").write_text("mine")
    calls = iter([build, None])
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(lowering, "build_plan", lambda *given: next(calls)(*given))
        write_folder(zoo.model("llama"), SMALL, folder)
    assert len(open_model(folder, options_for(folder, None, {}))[1]) == 2
    write_folder(folder, SMALL | {"tensor_parallel_size": 1}, folder)
    assert sorted(path.name for path in folder.iterdir()) == [MANIFEST, "notes.txt", "rank0"]
    assert not set(before) & set(plans_in(folder))
    assert open_model(folder, options_for(folder, 1, {}))[0].folder == zoo.model("llama")


def test_build_refuses_other_engines_and_other_peoples_folders(zoo, tmp_path):
    (tmp_path / "file").touch()
    for given, output, message in (
        ({"engine": "cuda"}, tmp_path / "new", "only the tensorrt engine"),
        ({}, zoo.model("llama"), "is not an engine folder and holds"),
        ({}, tmp_path / "file" / "below", "cannot write"),
    ):
        with pytest.raises(ConfigError, match=message):
            write_folder(zoo.model("llama"), given, output)


@pytest.mark.parametrize("differs", [None, "library", "card"])
def test_a_rank_uses_the_folders_plans_or_rebuilds_them_with_a_notice(
    kernel_device, zoo, tmp_path, monkeypatch, differs
):
    write_folder(zoo.model("qwen3"), SMALL, tmp_path / "engine")
    if differs:
        edit(tmp_path / "engine", lambda manifest: manifest["toolchain"].update({differs: "another"}))
    if kernel_device.type == "cpu":
        run_plans_on_the_cpu(monkeypatch)
    plans, rebuilt = execution.Plans(), []
    plans.store = Store(tmp_path / "cache")
    monkeypatch.setattr(tensorrt, "plans", lambda: plans)
    monkeypatch.setattr(execution, "build_plan", lambda *given: rebuilt.append(given) or lowering.build_plan(*given))
    (prebuilt,) = open_model(tmp_path / "engine", options_for(tmp_path / "engine", None, {}))[1]
    notice = tensorrt.adopt(prebuilt)
    rank = LocalRank(zoo.model("qwen3"), kernel_device, **SMALL)
    batch = rank.metadata_builder.build(Sequences([1, 2], [2], [0], [0], [[0]]))
    rank.program("tensorrt", "head")(batch, *rank.program("tensorrt")(batch, batch.tokens))
    assert f"the {differs} was another and is now" in notice if differs else notice is None
    assert len(rebuilt) == (len(plans._loaded) if differs else 0)

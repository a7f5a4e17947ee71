"""The options `hf_overrides`, `revision` and `tokenizer`."""

import json
import shutil

import pytest
import torch

from tests.support.models import byte_tokenizer, load, token_logprobs
from tests.support.quantized import edit_config
from tp_runtime import LLM, AdapterError, ModelError
from tp_runtime.adapters.folders import find_adapter
from tp_runtime.checkpoints import Checkpoint

YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64)
LINEAR = dict(rope_type="linear", factor=2.0)
OLD, NEW = "a" * 40, "b" * 40


def _config(folder, fields, overrides=None):
    (folder / "config.json").write_text(json.dumps(fields))
    return Checkpoint.open(folder, dummy=True, hf_overrides=overrides).config


@pytest.fixture
def hub(zoo, tmp_path, monkeypatch):
    """The hub's cache, offline, with two revisions of a model and of an adapter."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    adapters = zoo.adapters("llama")
    repositories = {"model": (zoo.model("llama"), zoo.model("qwen3")), "adapter": (adapters["dora"], adapters["lora"])}
    for name, folders in repositories.items():
        root = tmp_path / f"models--owner--{name}"
        (root / "refs").mkdir(parents=True)
        for reference, commit, folder in zip(("v1", "main"), (OLD, NEW), folders, strict=True):
            shutil.copytree(folder, root / "snapshots" / commit)
            (root / "refs" / reference).write_text(commit)


def test_a_revision_chooses_the_files(hub):
    assert Checkpoint.open("owner/model").config.model_type == "qwen3"
    for checkpoint in (Checkpoint.open("owner/model", revision="v1"), Checkpoint.open(f"owner/model@{OLD}")):
        assert checkpoint.config.model_type == "llama"
        assert all(OLD in tensor.path for tensor in checkpoint.tensors.values())
    found = find_adapter("owner/adapter"), find_adapter("owner/adapter", "v1"), find_adapter("owner/adapter@v1")
    assert [folder.name for folder in found] == [NEW, OLD, OLD]


def test_a_revision_that_cannot_be_had_is_named(hub, zoo):
    with pytest.raises(ModelError, match="its revision 'v2'"):
        Checkpoint.open("owner/model", revision="v2")
    with pytest.raises(ModelError, match="local folder, which has no revision"):
        Checkpoint.open(zoo.model("llama"), revision="v1")
    with pytest.raises(AdapterError, match="one revision"):
        find_adapter("owner/adapter@v1", "main")


def test_all_three_in_one_llm(ray_session, hub, zoo, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}!"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    options = dict(revision="v1", tokenizer=tmp_path / "tokenizer", hf_overrides={"rope_scaling": YARN})
    with LLM("owner/model", engine="cpu", **options) as llm:
        llm.load_adapter("old", "owner/adapter", revision="v1")
        assert llm.adapters()[0].kind == "dora"
        (answer,) = llm.chat([{"role": "user", "content": "Hello"}])
        assert answer.prompt_token_ids == tokenizer.encode("Hello!")
        (ours,) = llm.score([answer.prompt_token_ids])
    edited = shutil.copytree(zoo.model("llama"), tmp_path / "edited")
    edit_config(edited, rope_parameters=YARN | {"rope_theta": 500.0})
    theirs = token_logprobs(load(edited), answer.prompt_token_ids)
    torch.testing.assert_close(torch.tensor(ours), theirs, atol=1e-3, rtol=0)


def test_a_tokenizer_folder_without_one_is_refused(zoo):
    with pytest.raises(ModelError, match="holds no tokenizer"):
        Checkpoint.open(zoo.model("llama"), tokenizer=str(zoo.model("qwen3")))


@pytest.mark.parametrize(
    "stored", [{"rope_theta": 70.0, "rope_scaling": LINEAR}, {"rope_parameters": LINEAR | {"rope_theta": 70.0}}]
)
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 70.0}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 70.0}),
        ({"rope_parameters": YARN | {"rope_theta": 9.0}}, YARN | {"rope_theta": 9.0}),
        ({"rope_scaling": None}, {"rope_theta": 70.0}),
        ({"rope_theta": 9.0}, LINEAR | {"rope_theta": 9.0}),
    ],
)
def test_rope_overrides_mean_the_same_however_the_file_spells_it(tmp_path, stored, overrides, meant):
    expected = _config(tmp_path, {"model_type": "llama", "rope_parameters": meant}).frequencies
    assert _config(tmp_path, {"model_type": "llama"} | stored, overrides).frequencies == expected


@pytest.mark.parametrize("overrides", [{"sliding_window": 7}, {"text_config": {"sliding_window": 7}}])
def test_overrides_reach_the_language_model_of_a_multimodal_one(tmp_path, overrides):
    config = _config(tmp_path, {"model_type": "gemma3", "text_config": {"num_hidden_layers": 3}}, overrides)
    assert (config.sliding_window, config.num_hidden_layers) == (7, 3)


def test_a_bad_override_is_named(zoo):
    with pytest.raises(ModelError, match=r"with hf_overrides.*vocab_size"):
        Checkpoint.open(zoo.model("llama"), hf_overrides={"vocab_size": "many"})

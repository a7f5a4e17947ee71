import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tp_runtime import LLM, ConfigError, ModelError
from tp_runtime.checkpoints import Checkpoint


@pytest.fixture
def model(zoo, tmp_path):
    return shutil.copytree(zoo.model("llama"), tmp_path / "model")


def change_config(model, **changes):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "unknown architecture 'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "unknown RoPE type 'spiral'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "lacks the field"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 64}, r"gate_proj.weight .* shape \(170, 96\)"),
        ({"num_key_value_heads": 4}, "not a multiple"),
        ({"vocab_size": "many"}, "vocab_size"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(model, changes, named):
    change_config(model, **changes)
    with pytest.raises(ModelError, match=named):
        LLM(model)


@pytest.mark.parametrize("keep", [0, 5, 200, -1])
def test_cut_weights(model, keep):
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:keep])
    with pytest.raises(ModelError, match=r"model\.safetensors is cut short"):
        LLM(model)


def test_missing_weights(zoo, model, tmp_path):
    tensors = load_file(model / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, model / "model.safetensors")
    with pytest.raises(ModelError, match=r"no tensor model\.norm\.weight"):
        LLM(model)
    (model / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"no \.safetensors"):
        LLM(model)
    split = shutil.copytree(zoo.model("qwen3"), tmp_path / "split")
    lost = sorted(split.glob("*.safetensors"))[1]
    lost.unlink()
    with pytest.raises(ModelError, match=lost.name):
        LLM(split)


def test_something_other_than_a_model(zoo, tmp_path):
    with pytest.raises(ModelError, match="no folder"):
        LLM(tmp_path / "absent")
    with pytest.raises(ModelError, match="is an adapter"):
        LLM(zoo.adapters("llama")["lora"])


def test_configs_as_editors_and_older_transformers_save_them(model):
    clean = Checkpoint.open(model).config
    config = json.loads((model / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"], config["torch_dtype"] = config["rope_scaling"].pop("rope_theta"), config.pop("dtype")
    (model / "config.json").write_text(json.dumps(config, indent=1) + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert Checkpoint.open(model).config == clean


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tensor_parallel_size": 7}, "only 6 query heads"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size=0"),
        ({"dtype": "int8"}, "one of auto, bfloat16"),
        ({"max_model_len": 513}, "only 512 positions"),
        ({"max_lora": 4}, "did you mean max_loras"),
        ({"adapter_dir": "absent", "tensor_parallel_size": 2, "engine": "cuda"}, "is not a folder"),
        ({"gpu_memory_utilization": 1e-6, "engine": "cpu"}, "does not fit"),
        ({"num_gpu_blocks_override": 2, "max_model_len": 200, "engine": "cpu"}, "room for 128 tokens"),
    ],
)
def test_options_that_cannot_be_honoured(ray_session, zoo, options, named):
    with pytest.raises(ConfigError, match=named):
        LLM(zoo.model("llama"), **options)

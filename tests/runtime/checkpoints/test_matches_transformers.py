"""A model folder means here what it means to transformers, however it was saved."""

import json
import random
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import all_logprobs, load, random_prompts
from tests.support.quantized import edit_config, local_logprobs
from tp_runtime import ModelError
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.checkpoints.architectures import MODEL_TYPES
from tp_runtime.checkpoints.tensors import EMBEDDING, LM_HEAD
from tp_runtime.loader.executor_config import describe_shards
from tp_runtime.models import FAMILIES
from tp_runtime.options import Options
from tp_runtime.quantizer import Job, quantize
from tp_runtime.tokenizer import Tokenizer

(TOKENS,) = random_prompts([24], vocabulary=50)
ABSENT = object()
SLIDING, FULL = "sliding_attention", "full_attention"
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
ROPES = [
    {},
    {"rope_theta": 50, "rope_scaling": None},
    {"rope_theta": 70.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
    {"rope_theta": 70.0, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    {"rope_theta": 70.0, "rope_parameters": {"rope_theta": 20.0}},
    {"rope_parameters": {"rope_theta": 20.0}, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    {"rope_parameters": LLAMA3 | {"rope_theta": 90.0}},
    {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}},
    {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}, "original_max_position_embeddings": 16},
]
TIES = ["untied", "untied-equal", "embedding", "head", "equal", "equal-in-two-types", "different", "one-value-differs"]


def draw_config(draw, family):
    """Every family also gets the others' fields, which it must ignore where transformers does."""
    choices = {
        "num_key_value_heads": [1, 2, 8, ABSENT if "qwen" not in family else None],
        "head_dim": [4, 8, ABSENT],
        "max_position_embeddings": [64, ABSENT],
        "rms_norm_eps": [1e-2, ABSENT],
        "hidden_act": ["silu", "swish", ABSENT],
        "attention_bias": [True, False, ABSENT],
        "mlp_bias": [True, False, ABSENT],
        "sliding_window": [3, 9, None, ABSENT],
        "use_sliding_window": [True, True, False, ABSENT],
        "max_window_layers": [0, 1, ABSENT],
        "pad_token_id": [TOKENS[0], ABSENT],
        "pretraining_tp": [2, ABSENT],
        draw.choice(["dtype", "torch_dtype"]): ["float32", "bfloat16", "half", None, ABSENT],
    }
    config = {name: value for name, values in choices.items() if (value := draw.choice(values)) is not ABSENT}
    if family != "llama" and draw.random() < 0.5:
        config |= {"sliding_window": 5, "use_sliding_window": True, "layer_types": draw.sample([SLIDING, FULL], 2)}
    if family == "ministral" or "layer_types" in config:  # transformers' Ministral cannot run without these
        config = {"head_dim": 8} | config | {"sliding_window": config.get("sliding_window") or 7}
    shape = dict(vocab_size=50, hidden_size=32, intermediate_size=20, num_hidden_layers=2, num_attention_heads=8)
    return {"model_type": family} | shape | config | draw.choice(ROPES)


def draw_tensors(folder, tie):
    """Random values for the parameters that transformers finds in the folder's config.json."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    tensors = {
        name: (0.3 * torch.randn(meta.shape) + name.endswith("norm.weight")).bfloat16()
        for name, meta in model.state_dict().items()
    }
    if tie not in ("untied", "different"):
        tensors[LM_HEAD] = tensors[EMBEDDING].to(torch.float32 if "types" in tie else torch.bfloat16, copy=True)
    if tie == "one-value-differs":
        tensors[LM_HEAD][-1, -1] += 1
    tensors.pop({"embedding": LM_HEAD, "head": EMBEDDING}.get(tie), None)
    strays = {"lm_head.bias": torch.ones(50), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    return tensors | {name: tensor.bfloat16() for name, tensor in strays.items()}


def save_tensors(draw, folder, tensors):
    rename = draw.choice([str, lambda name: name.removeprefix("model."), lambda name: f"model.{name}"])
    tensors = {rename(name): tensor for name, tensor in tensors.items()}
    file = draw.choice(["model.safetensors", "pytorch_model.bin", "named.safetensors"])
    save = torch.save if file.endswith(".bin") else save_file
    if sharded := draw.random() < 0.4:
        places = {name: f"{draw.randrange(2)}-{file}" for name in tensors}
        for shard in set(places.values()):
            save({name: tensors[name] for name in tensors if places[name] == shard}, folder / shard)
        (folder / f"{file}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    else:
        save(tensors, folder / file)
    if file == "named.safetensors":
        edit_config(folder, transformers_weights=f"{file}.index.json" if sharded else file)
        save_file({name: torch.zeros_like(tensor) for name, tensor in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("tie", TIES)
@pytest.mark.parametrize("family", ["llama", "mistral", "ministral", "qwen2", "qwen3"])
def test_any_config_saved_in_any_way(tmp_path, family, tie):
    for seed in range(2):
        draw, folder = random.Random(f"{family} {tie} {seed}"), tmp_path / str(seed)
        torch.manual_seed(seed)
        config = draw_config(draw, family) | ({} if tie.startswith("untied") else {"tie_word_embeddings": True})
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_tensors(draw, folder, draw_tensors(folder, tie))
        theirs, ours = load(folder), Checkpoint.open(folder).config
        logprobs = local_logprobs(folder, TOKENS, max_model_len=32)
        torch.testing.assert_close(logprobs, all_logprobs(theirs, TOKENS), atol=1e-4, rtol=0)
        assert ours.tie_word_embeddings == (theirs.lm_head.weight is theirs.model.embed_tokens.weight)
        assert ours.max_position_embeddings == theirs.config.max_position_embeddings
        if "types" not in tie:
            assert getattr(torch, ours.dtype) == load(folder, "auto").dtype


def test_every_model_type_has_a_family():
    assert set(MODEL_TYPES) == set(FAMILIES)


@pytest.fixture
def model(zoo, tmp_path):
    return shutil.copytree(zoo.model("llama-tied"), tmp_path / "model")


def test_a_bare_decoder_with_a_tied_head(zoo, tmp_path):
    zoo.reference("qwen2").model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        local_logprobs(tmp_path, TOKENS), all_logprobs(load(tmp_path), TOKENS), atol=1e-4, rtol=0
    )


def test_a_difference_in_the_last_row_of_a_large_head_unties_it(model):
    embedding = torch.randn(20_000, 96)
    for change, tied in ((0, True), (1, False)):
        head = embedding.clone()
        head[-1, -1] += change
        save_file({EMBEDDING: embedding, LM_HEAD: head}, model / "model.safetensors")
        assert Checkpoint.open(model).config.tie_word_embeddings == tied


@pytest.mark.parametrize(
    ("in_config", "generation"),
    [(7, {"eos_token_id": [3, 4]}), (7, {"eos_token_id": 2.0}), (7, {}), ([7, 8], None), (ABSENT, None)],
)
def test_end_tokens_are_those_of_generate(model, in_config, generation):
    config = json.loads((model / "config.json").read_text()) | {"eos_token_id": in_config}
    (model / "config.json").write_text(
        json.dumps({name: value for name, value in config.items() if value is not ABSENT})
    )
    (model / "generation_config.json").unlink()
    if generation is not None:
        (model / "generation_config.json").write_text(json.dumps(generation))
    theirs = load(model).generation_config.eos_token_id or []
    assert list(Checkpoint.open(model).config.eos_token_id) == (theirs if isinstance(theirs, list) else [theirs])


def test_an_end_token_written_as_a_float_does_not_stop_the_tokenizer(model):
    expected = transformers.AutoTokenizer.from_pretrained(model).encode("hello")
    edit_config(model, eos_token_id=2.0)
    assert Tokenizer(model).encode("hello") == expected


def test_fields_that_the_forward_pass_does_not_read_may_be_sloppy(model):
    (model / "generation_config.json").unlink()
    edit_config(model, eos_token_id=2.0, bos_token_id="<s>", initializer_range=2, use_cache=None)
    assert repr(Checkpoint.open(model).config.eos_token_id) == "(2,)"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ({"layer_types": [FULL, "linear_attention"]}, "linear_attention"),
        ({"layer_types": [FULL]}, "layer_types"),
        ({"rope_parameters": {FULL: {"rope_type": "linear", "factor": 2.0}}}, "rope_parameters"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 0}, "sliding_window"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"transformers_weights": "../model.safetensors"}, "transformers_weights"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ({"eos_token_id": 2.5}, "eos_token_id"),
    ],
)
def test_what_would_give_another_answer_is_refused_by_name(model, changes, named):
    (model / "generation_config.json").unlink()
    edit_config(model, **changes)
    with pytest.raises(ModelError, match=named):
        describe_shards(Checkpoint.open(model), Options(), "cpu")


@pytest.mark.parametrize("stored", [[LM_HEAD], [EMBEDDING, LM_HEAD]])
def test_the_quantizer_keeps_the_head_that_is_used(model, tmp_path, stored):
    tensors = load_file(model / "model.safetensors") | {name: torch.randn(301, 96) for name in (EMBEDDING, LM_HEAD)}
    kept = {name: tensor for name, tensor in tensors.items() if name != EMBEDDING or name in stored}
    save_file(kept, model / "named.safetensors")
    edit_config(model, transformers_weights="named.safetensors")
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(200))))
    quantize(Job(str(model), "fp8", tmp_path / "text.txt", tmp_path / "out", device="cpu"))
    written = load_file(tmp_path / "out" / "model.safetensors")
    tied = Checkpoint.open(tmp_path / "out").config.tie_word_embeddings
    assert tied == (len(stored) == 1)
    assert torch.equal(written[EMBEDDING if tied else LM_HEAD], tensors[LM_HEAD])


def test_two_tensors_for_one_parameter_are_refused(model):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    save_file(tensors | {"norm.weight": torch.ones(96)}, model / "model.safetensors")
    with pytest.raises(ModelError, match=r"both model\.norm\.weight and norm\.weight"):
        Checkpoint.open(model)


def test_an_adapter_in_the_models_folder_is_named(zoo, model, caplog):
    shutil.copytree(zoo.adapters("llama")["lora"], model, dirs_exist_ok=True)
    Checkpoint.open(model)
    assert "also holds an adapter" in caplog.text
    (model / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="is an adapter"):
        Checkpoint.open(model)


def test_a_window_that_only_transformers_cache_obeys_is_named(model, caplog):
    edit_config(model, sliding_window=8)
    Checkpoint.open(model)
    assert "sliding_window" in caplog.text


def test_compressed_tensors_settings_that_are_not_applied_are_named(model, caplog):
    fp8 = {"num_bits": 8, "type": "float"}
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    for module, group, named in (
        ("model.layers.0.self_attn.q_proj", {"output_activations": fp8}, "output_activations"),
        ("model.embed_tokens", {}, r"embed_tokens\.weight_scale"),
    ):
        save_file(tensors | {f"{module}.weight_scale": torch.ones(1)}, model / "model.safetensors")
        groups = {"all": {"targets": ["Linear"], "weights": fp8} | group}
        settings = {"quant_method": "compressed-tensors", "config_groups": groups, "kv_cache_scheme": fp8}
        edit_config(model, quantization_config=settings)
        with pytest.raises(ModelError, match=named):
            describe_shards(Checkpoint.open(model), Options(), "cpu")
    assert "kv_cache_scheme" in caplog.text

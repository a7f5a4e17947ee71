"""The language model of a multimodal checkpoint, and adapters that were trained on either form of it."""

import functools
import json
import re
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests.support.models import ALL_FAMILIES, all_logprobs, byte_tokenizer, random_model, random_prompts, tiny_config
from tests.support.quantized import distance
from tests.support.scoring import read_adapter, score
from tests.support.variants import write_variant
from tp_runtime import AdapterError, ModelError
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.quantizer import Job, quantize

(TOKENS,) = random_prompts([30], vocabulary=290)
_TOWER = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
_IMAGES = dict(_TOWER, image_size=8, patch_size=4)
_QWEN_TOWER = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2)
# The family inside each, and its other settings.
WRAPPERS = {
    "gemma3": ("gemma3", dict(vision_config=_IMAGES, mm_tokens_per_image=4)),
    "gemma4": (
        "gemma4",
        dict(vision_config=dict(_TOWER, head_dim=8, num_key_value_heads=2, position_embedding_size=4)),
    ),
    "gemma4_unified": ("gemma4-unified", {}),
    "llava": ("llama", dict(vision_config=dict(_IMAGES, model_type="clip_vision_model"))),
    "mistral3": ("ministral3", dict(vision_config=dict(_IMAGES, model_type="pixtral", head_dim=8))),
    "qwen3_5": ("qwen3_5", dict(vision_config=_QWEN_TOWER)),
    "qwen3_5_moe": ("qwen3_5_moe", dict(vision_config=_QWEN_TOWER)),
}
# The prefixes of the decoder and the head: in a text model, in a multimodal one, and there before transformers 4.52.
FORMS = [("model.", ""), ("model.language_model.", ""), ("language_model.model.", "language_model.")]


def _load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, use_kernels=False).eval()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(wrapper):
        family, settings = WRAPPERS[wrapper]
        model_type, text = ALL_FAMILIES[family]
        text_config = tiny_config(model_type, **text | {"pad_token_id": 0}).to_dict()
        config = transformers.AutoConfig.for_model(wrapper, text_config=text_config, image_token_id=299, **settings)
        folder = tmp_path_factory.mktemp(wrapper)
        random_model(config, transformers.AutoModelForImageTextToText).save_pretrained(folder)
        return folder

    return save


@torch.no_grad()
def _train(model, folder, **config):
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(r=4, use_dora=True, **config))
    for parameter in adapted.parameters():
        parameter += parameter.requires_grad * 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def _respell(source, folder, old, new):
    """The adapter as PEFT would have saved it from another form of the model."""

    def respell(text):
        return text.replace(f"{old[1]}lm_head", f"{new[1]}lm_head").replace(f"{old[0]}layers", f"{new[0]}layers")

    folder.mkdir()
    (folder / "adapter_config.json").write_text(respell((source / "adapter_config.json").read_text()))
    tensors = load_file(source / "adapter_model.safetensors")
    save_file({respell(key): tensor for key, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    return folder


def _assert_close(ours, theirs):
    torch.testing.assert_close(ours, all_logprobs(theirs, TOKENS), atol=1e-3, rtol=0)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_text_with_and_without_an_adapter_on_every_linear_module(saved, tmp_path, wrapper):
    model = saved(wrapper)
    _assert_close(score(model, TOKENS), _load(model))
    adapted = _train(_load(model), tmp_path, target_modules="all-linear")
    _assert_close(score(model, TOKENS, tmp_path), adapted)


@pytest.mark.parametrize("form", FORMS)
def test_an_adapter_of_any_form_loads_on_either_with_its_patterns(zoo, saved, tmp_path, form):
    patterns = dict(
        target_modules="model.language_model.layers.[01].(self_attn.q_proj|mlp.down_proj)|lm_head",
        rank_pattern={"^model.language_model.layers.1.mlp.down_proj": 7},
        alpha_pattern={"^model.language_model.layers.0.self_attn.q_proj": 30, "^lm_head": 2},
    )
    whole, text = _load(saved("llava")), transformers.LlamaForCausalLM(tiny_config("llama", **ALL_FAMILIES["llama"][1]))
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    text.save_pretrained(tmp_path / "text")
    adapted = _train(whole, tmp_path / "trained", **patterns)
    adapter = _respell(tmp_path / "trained", tmp_path / "adapter", FORMS[1], form)
    for model in (saved("llava"), tmp_path / "text"):
        _assert_close(score(model, TOKENS, adapter), adapted)


def test_weights_under_the_names_that_were_published(saved, tmp_path):
    model = _load(saved("llava"))
    shutil.copy(saved("llava") / "config.json", tmp_path)
    renamed = {
        re.sub(r"^lm_head", "language_model.lm_head", name)
        .replace("model.language_model.", "language_model.model.")
        .removeprefix("model."): tensor
        for name, tensor in model.state_dict().items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    _assert_close(score(tmp_path, TOKENS), model)


def test_factors_for_the_vision_tower_are_reported_as_unused(saved, tmp_path, caplog):
    model = saved("gemma3")
    _train(_load(model), tmp_path / "both", target_modules=["q_proj"], modules_to_save=["multi_modal_projector"])
    with read_adapter(model, tmp_path / "both") as version:
        assert version.description.unused == ("multi_modal_projector", "vision_tower")
    assert re.search("'adapter' .* unused.*vision_tower", caplog.text)
    _train(_load(model), tmp_path / "vision", target_modules=["fc1"])
    with pytest.raises(AdapterError, match="only vision_tower"), read_adapter(model, tmp_path / "vision"):
        pass


def test_factors_for_k_in_a_layer_that_shares_its_cache_are_reported_as_unused(zoo, tmp_path):
    path = write_variant(zoo.model("gemma4"), tmp_path, "rank-256") / "adapter_model.safetensors"
    tensors = load_file(path)
    extra = {key.replace(".0.", ".2."): tensor.clone() for key, tensor in tensors.items() if ".0.self_attn.k_" in key}
    save_file(tensors | extra, path)
    with read_adapter(zoo.model("gemma4"), tmp_path) as version:
        assert version.description.unused == ("k and v of shared-KV layers",)


def test_the_quantizer_keeps_the_names_and_the_vision_tower(saved, tmp_path):
    model = shutil.copytree(saved("llava"), tmp_path / "model")
    byte_tokenizer().save_pretrained(model)
    (tmp_path / "text.txt").write_text(text := " ".join(map(str, range(200))))
    quantize(Job(str(model), "fp8", tmp_path / "text.txt", tmp_path / "out", device="cpu"))
    before, after = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "out"))
    assert {name for name in after if not name.endswith("_scale")} == set(before)
    assert (
        "re:.*vision_tower" in json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["ignore"]
    )
    tokens = byte_tokenizer().encode(text[:50])
    exact, at_load = score(model, tokens), score(model, tokens, quantization="fp8")
    assert 0 < distance(score(tmp_path / "out", tokens), exact) < 1.5 * distance(at_load, exact)


def test_a_sparse_config_gets_transformers_defaults_and_its_end_tokens(tmp_path):
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024, "eos_token_id": 1}
    config = {"model_type": "gemma3", "text_config": text, "torch_dtype": "bfloat16", "eos_token_id": [1, 106]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ours, theirs = Checkpoint.open(tmp_path, dummy=True).config, transformers.AutoConfig.from_pretrained(tmp_path)
    assert (ours.vocab_size, ours.layer_types) == (theirs.text_config.vocab_size, tuple(theirs.text_config.layer_types))
    assert (ours.dtype, ours.eos_token_id, ours.tie_word_embeddings) == ("bfloat16", (1, 106), True)


def test_another_language_model_inside_is_refused_by_name(saved):
    with pytest.raises(ModelError, match="text_config is a 'gpt2'"):
        Checkpoint.open(saved("llava"), hf_overrides={"text_config": {"model_type": "gpt2"}})

"""What trainers really save is served, and the advice in each refusal works."""

import copy
import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from tests.support.models import VOCABULARY, load, random_prompts, reference, token_logprobs
from tests.support.quantized import edit_config
from tests.support.variants import variant_prompt, variant_reference, write_variant
from tp_runtime import LLM, AdapterError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
(PROMPT,) = random_prompts([12])
Q = "base_model.model.model.layers.1.self_attn.q_proj"


def assert_served(llm, source, theirs, prompt=PROMPT, **keywords):
    llm.load_adapter("tuned", source, replace=True, **keywords)
    ours = torch.tensor(llm.score([prompt], "tuned")[0])
    torch.testing.assert_close(ours, token_logprobs(theirs, prompt), atol=1e-3, rtol=0)


@torch.no_grad()
def train(model, vocabulary=VOCABULARY, initial=None, **config):
    torch.manual_seed(0)
    base = load(model)
    base.resize_token_embeddings(vocabulary, mean_resizing=False)
    adapted = get_peft_model(base, LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | config))
    if initial:
        adapted.save_pretrained(initial)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    return adapted.eval()


def edit_adapter(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_field_that_peft_ignores_gets_a_warning(llm, zoo, edited, caplog):
    folder = edited(unsloth_training_method="qlora", trained_by="someone")
    assert_served(llm, folder, reference(zoo.model("llama"), folder))
    assert "unsloth_training_method, trained_by" in caplog.text


def test_a_field_that_a_later_peft_may_obey_is_refused_until_removed(llm, zoo, edited):
    later = dict(peft_version="7.1.0.dev0@abc", unsloth_fixed=True)
    with pytest.raises(AdapterError, match=r"use_new_maths.*PEFT 7\.1.*remove it"):
        llm.load_adapter("tuned", edited(use_new_maths=True, **later))
    assert_served(llm, edited(**later), zoo.reference("llama", "lora"))


@pytest.mark.parametrize(
    "name", ["rank-1-dora", "bias-all", "lora-bias", "ends-added", "saved-added", "tokens", "tokens-and-head"]
)
def test_a_whole_state_dict_with_its_frozen_weights(llm, zoo, tmp_path, name):
    theirs = variant_reference(zoo.model("llama"), write_variant(zoo.model("llama"), tmp_path, name), name)
    prompt, config = variant_prompt(name, 12), theirs.peft_config["default"]
    state = theirs.state_dict() | {"base_model.model.model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    assert_served(llm, state, theirs, prompt, config=config)
    save_file({key: tensor.clone() for key, tensor in state.items()}, tmp_path / "adapter_model.safetensors")
    assert_served(llm, tmp_path, theirs, prompt)


def test_frozen_weights_take_no_room_and_are_compared_in_every_file(llm, zoo, edited):
    folder, state = edited(), zoo.reference("llama", "lora").state_dict()
    save_file(state, folder / "adapter_model.safetensors")
    llm.load_adapter("whole", folder)
    descriptions = [llm._engine.adapter_registry.get(name).description for name in ("whole", "lora")]
    assert len({(description.size, description.modules) for description in descriptions}) == 1
    changed = f"{Q}.base_layer.weight"
    save_file(state | {changed: state[changed] + 0.01}, folder / "adapter_model.safetensors")
    with pytest.raises(AdapterError, match=r"q_proj, which is not this model's.*save_pretrained.*merge_and_unload"):
        llm.load_adapter("changed", folder)


def test_shards_that_were_not_gathered_are_named(llm, edited):
    with pytest.raises(AdapterError, match=r"lora_A\.weight is empty.*ZeRO-3"):
        llm.load_adapter("tuned", edited(change=lambda saved: saved.update({f"{Q}.lora_A.weight": torch.ones(0)})))


@pytest.mark.parametrize(("adapted", "missing"), [("embed_tokens", "lm_head"), ("lm_head", "model.embed_tokens")])
def test_the_advice_for_rows_that_peft_will_not_save(llm, zoo, tmp_path, adapted, missing):
    model, prompt, short = zoo.model("llama"), [*PROMPT, VOCABULARY + 1, 3], missing.rpartition(".")[2]
    theirs = train(model, VOCABULARY + 2, target_modules=[adapted])
    theirs.save_pretrained(tmp_path, save_embedding_layers=True)
    key, weights = f"base_model.model.{missing}.weight", tmp_path / "adapter_model.safetensors"
    with pytest.raises(AdapterError, match=f"{short} in modules_to_save or target_modules, or add .* as {key}"):
        llm.load_adapter("tuned", tmp_path)
    save_file({name: t.clone() for name, t in load_file(weights).items()} | {key: theirs.state_dict()[key]}, weights)
    assert_served(llm, tmp_path, theirs, prompt)
    for config in (dict(target_modules=[adapted], modules_to_save=[short]), dict(target_modules=[adapted, short])):
        theirs = train(model, VOCABULARY + 2, **config)
        theirs.save_pretrained(tmp_path)
        assert_served(llm, tmp_path, theirs, prompt)


def test_the_advice_for_rows_that_peft_was_told_not_to_save(llm, zoo, tmp_path):
    theirs = train(zoo.model("llama"), VOCABULARY + 2, trainable_token_indices=[VOCABULARY, VOCABULARY + 1])
    theirs.save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(AdapterError, match="save_embedding_layers=True"):
        llm.load_adapter("tuned", tmp_path)
    theirs.save_pretrained(tmp_path, save_embedding_layers=True)
    assert_served(llm, tmp_path, theirs, [*PROMPT, VOCABULARY + 1, 3])


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_the_advice_for_an_altered_base(llm, zoo, tmp_path, init):
    theirs = train(zoo.model("llama"), initial=tmp_path / "initial", init_lora_weights=init)
    theirs.save_pretrained(tmp_path / "tuned")
    with pytest.raises(AdapterError, match="path_initial_model_for_weight_conversion"):
        llm.load_adapter("tuned", tmp_path / "tuned")
    before = copy.deepcopy(theirs)
    theirs.save_pretrained(tmp_path / "tuned", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    assert_served(llm, tmp_path / "tuned", before)


@pytest.mark.parametrize("config", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_conversion_is_not_advised_where_it_would_drop_tensors(llm, edited, config):
    with pytest.raises(AdapterError, match=r"pissa.*merge_and_unload"):
        llm.load_adapter("tuned", edited(init_lora_weights="pissa", **config))


@pytest.fixture(scope="module")
def falsely_tied(ray_session, zoo, tmp_path_factory):
    """Its config.json ties a head that differs. PEFT then ties an adapter's tensors, but not the base's."""
    model = shutil.copytree(zoo.model("llama"), tmp_path_factory.mktemp("falsely_tied") / "model")
    edit_config(model, tie_word_embeddings=True)
    with LLM(model, engine="cpu") as llm:
        yield model, llm


@pytest.mark.parametrize(
    "name", ["head-dora", "ends-tied-dora", "embedding-moved", "ends-added", "saved-embedding", "saved-tied", "tokens"]
)
def test_adapters_of_a_model_whose_tied_head_differs(falsely_tied, tmp_path, name):
    model, llm = falsely_tied
    theirs = variant_reference(model, write_variant(model, tmp_path, name), name)
    assert_served(llm, tmp_path, theirs, variant_prompt(name, 12))


@pytest.mark.parametrize("name", ["shortened-factors", "tokens-added-alone"])
def test_resizing_such_a_model_needs_both_weights(falsely_tied, tmp_path, name):
    model, llm = falsely_tied
    with pytest.raises(AdapterError, match=r"resizes the vocabulary.*save_embedding_layers=True"):
        llm.load_adapter("tuned", write_variant(model, tmp_path, name), replace=True)


def test_the_advice_for_tied_factors_that_differ(falsely_tied, tmp_path):
    model, llm = falsely_tied
    weights = write_variant(model, tmp_path, "ends-tied") / "adapter_model.safetensors"
    save_file({key: t * (2 if "lm_head.lora" in key else 1) for key, t in load_file(weights).items()}, weights)
    with pytest.raises(AdapterError, match="set it to false and name both in target_modules"):
        llm.load_adapter("tuned", tmp_path, replace=True)
    edit_adapter(tmp_path, ensure_weight_tying=False, target_modules=["embed_tokens", "lm_head"])
    assert_served(llm, tmp_path, PeftModel.from_pretrained(load(model), tmp_path))

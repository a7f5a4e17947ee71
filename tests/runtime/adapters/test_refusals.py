"""A refusal names its cause and changes nothing."""

import os
import pickle

import pytest
import torch
from safetensors.torch import load_file

from tests.support.models import random_prompts
from tp_runtime import AdapterError, RequestError, UnknownAdapterError

(PROMPT,) = random_prompts([9])
Q = "base_model.model.model.layers.1.self_attn.q_proj"
EMBEDDING = "base_model.model.model.embed_tokens.weight"


@pytest.fixture
def refused(llm):
    def check(source, cause, **keywords):
        before = [(info.name, info.rank) for info in llm.adapters()], llm._engine.adapter_registry.get("lora")
        for name in ("new", "lora"):
            with pytest.raises(AdapterError, match=cause):
                llm.load_adapter(name, source, replace=True, **keywords)
        assert ([(info.name, info.rank) for info in llm.adapters()], llm._engine.adapter_registry.get("lora")) == before

    return check


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"peft_type": "ADALORA"}, "ADALORA"),
        ({"peft_type": None}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "OLoRA"}, "OLoRA.*path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "loftq"}, "loftq.*save the base"),
        ({"init_lora_weights": "novel"}, "novel.*unknown"),
        ({"kasa_config": {}}, "kasa_config"),
        ({"alora_invocation_tokens": [4]}, "alora_invocation_tokens"),
        ({"enable_lora": [True, False, True]}, "enable_lora"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"use_something_new": True, "peft_version": "7.0.0"}, "use_something_new"),
        ({"r": "four"}, r"\$\.r"),
        ({"r": 8}, "configured rank 8"),
        ({"r": 257}, "max_lora_rank is 256"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"use_dora": True}, "lacks its lora_magnitude_vector"),
        ({"lora_bias": True}, "lacks its lora_B.bias"),
        ({"target_modules": ["q_proj"]}, "left unused"),
        ({"layers_to_transform": 0}, "layers.1.*left unused"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.*missing"),
        ({"trainable_token_indices": [3]}, "trainable_tokens_delta"),
        ({"target_modules": "("}, "not a regular expression"),
        ({"alpha_pattern": {"(.*)" * 12 + r"\3\4\5\6\7\8\9[!?]": 4}}, "takes too long"),
        ({"rank_pattern": {"(a{999}){999}": 4}}, "too large"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_configurations(refused, edited, config, cause):
    refused(edited(**config), cause)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({f"{Q}.lora_A.weight": torch.zeros(4, 64)}, r"q_proj.lora_A.weight has the shape \(4, 64\).*another model"),
        ({f"{Q}.lora_A.weight": torch.full((4, 96), torch.nan)}, "q_proj.lora_A.weight holds NaN"),
        ({f"{Q}.lora_B.weight": torch.full((96, 4), -torch.inf).half()}, "q_proj.lora_B.weight holds NaN or inf"),
        ({f"{Q}.lora_A.weight": torch.full((4, 96), 1e300, dtype=torch.float64)}, "too large for float32"),
        ({f"{Q}.lora_A.weight": torch.zeros(4, 96, dtype=torch.int8)}, "int8"),
        ({f"{Q}.lora_A.other.weight": torch.zeros(4, 96)}, "two adapters"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(96)}, "lora_magnitude_vector would be left unused"),
        ({f"{Q}.base_layer.weight": torch.ones(96, 96)}, "whole weight of model.layers.1.self_attn.q_proj"),
        ({f"{Q.replace('.1.', '.2.')}.lora_A.weight": torch.ones(4, 96)}, "layers.2.*fits no module"),
        ({"base_model.model.score.weight": torch.ones(2, 96)}, "score.weight fits no module"),
        ({EMBEDDING: torch.ones(305, 96)}, "lacks the new rows of lm_head"),
        ({EMBEDDING: torch.ones(100, 96)}, "vocabulary of 100"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value[-20:],
)
def test_tensors(refused, edited, tensors, cause):
    refused(edited(change=lambda saved: saved.update(tensors)), cause)


def test_missing_tensors(refused, edited):
    refused(edited(change=lambda saved: saved.pop(f"{Q}.lora_B.weight")), "q_proj lacks its lora_B")
    refused(edited(change=dict.clear), "no tensors")


def test_an_adapter_for_another_model(refused, zoo):
    refused(zoo.adapters("qwen3")["lora"], "another model")


def test_damaged_files(refused, edited):
    folder = edited()
    weights = folder / "adapter_model.safetensors"
    whole, tensors = weights.read_bytes(), {key: one.clone() for key, one in load_file(weights).items()}
    for data in (whole[:-1], whole[:100], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        weights.write_bytes(data)
        refused(folder, "cut short|not a safetensors file")
    weights.unlink()
    refused(folder, "neither adapter_model.safetensors nor")
    torch.save(tensors, pickled := folder / "adapter_model.bin")
    for data in (pickled.read_bytes()[:-50], pickle.dumps(ValueError("not a tensor"), protocol=2)):
        pickled.write_bytes(data)
        refused(folder, "cut short, or holds more than tensors")
    os.truncate(pickled, 9 << 30)
    refused(folder, "larger than 8 GiB")
    pickled.unlink()
    (folder / "adapter_config.json").write_text("{")
    refused(folder, "not valid JSON")
    refused(folder / "nowhere", "no folder")


def test_tensors_in_memory(refused, edited):
    refused({f"{Q}.lora_A.weight": torch.ones(4, 96)}, "need config=")
    refused({f"{Q}.lora_A.weight": [1.0]}, "dense tensor", config={})
    refused(edited(), "config= goes with tensors", config={})


def test_names(llm, edited):
    for name in ("", "a\nb", 3, "x" * 256):
        with pytest.raises(AdapterError, match="an adapter's name"):
            llm.load_adapter(name, edited())
    with pytest.raises(AdapterError, match="replace=True"):
        llm.load_adapter("lora", edited())
    for call in (lambda: llm.score([PROMPT], "nobody"), lambda: llm.unload_adapter("nobody")):
        with pytest.raises(UnknownAdapterError, match="nobody"):
            call()


def test_an_id_that_only_another_adapter_has(llm, edited):
    ends = {EMBEDDING: torch.ones(303, 96), "base_model.model.lm_head.weight": torch.ones(303, 96)}
    llm.load_adapter("wider", edited(change=lambda saved: saved.update(ends)))
    assert len(llm.score([[302, 301]], "wider")[0]) == 1
    for name, token in (("wider", 303), ("lora", 301), (None, 301)):
        with pytest.raises(RequestError, match=f"token id {token}"):
            llm.score([[1, token]], name)


def test_another_base_name_or_a_stripped_module_only_warns(llm, edited, caplog):
    llm.load_adapter("renamed", edited(base_model_name_or_path="someone/llama-bnb-4bit", use_future_thing=False))
    assert "someone/llama-bnb-4bit" in caplog.text
    torch.testing.assert_close(*llm.score([PROMPT] * 2, ["renamed", "lora"]), atol=1e-4, rtol=0)
    llm.load_adapter("stripped", edited(change=lambda saved: [saved.pop(f"{Q}.lora_{x}.weight") for x in "AB"]))
    assert "have no tensors, such as model.layers.1.self_attn.q_proj" in caplog.text

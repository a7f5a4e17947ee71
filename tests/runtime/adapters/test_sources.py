"""Adapters from elsewhere than a folder of safetensors, and what comes with them."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import get_peft_model_state_dict

from tests.support.models import VOCABULARY, byte_tokenizer, load, random_prompts, reference, token_logprobs
from tests.support.variants import write_variant
from tp_runtime import AdapterError, AdapterInfo, SamplingParams

(PROMPT,) = random_prompts([20])
MODULE_IDS = {"q_proj": 1, "k_proj": 2, "v_proj": 3, "o_proj": 4, "gate_proj": 5, "down_proj": 6, "up_proj": 7}


def assert_matches(llm, name, theirs, atol=1e-3):
    ours = torch.tensor(llm.score([PROMPT], name)[0])
    torch.testing.assert_close(ours, token_logprobs(theirs, PROMPT), atol=atol, rtol=0)


def write_npy(folder, rows, dtype=torch.float32):
    """`rows` has (module id, layer, A, scaled B, and DoRA's gain if there is one)."""
    flat = [torch.cat([part.detach().flatten() for part in row[2:]]) for row in rows]
    weights = torch.nn.utils.rnn.pad_sequence(flat, batch_first=True)[None].to(dtype)
    config = np.array([[(module, layer, len(a), len(rest) == 2) for module, layer, a, *rest in rows]], np.int32)
    folder.mkdir(exist_ok=True)
    np.save(folder / "model.lora_config.npy", config if config[..., 3].any() else config[..., :3])
    raw = weights.view(torch.int16).numpy().view("V2") if dtype == torch.bfloat16 else weights.numpy()
    np.save(folder / "model.lora_weights.npy", raw)
    return folder


def npy_rows(model):
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            a, b = layer.lora_A.default.weight, layer.lora_B.default.weight * layer.scaling["default"]
            magnitudes = [vector.weight for vector in layer.lora_magnitude_vector.values()]
            gains = [magnitude / (layer.base_layer.weight + b @ a).norm(dim=1) for magnitude in magnitudes]
            yield MODULE_IDS[name.split(".")[-1]], int(name.split(".")[4]), a, b, *gains


@pytest.mark.parametrize("name", ["lora", "dora"])
def test_npy(llm, zoo, tmp_path, name):
    llm.load_adapter("npy", write_npy(tmp_path, list(npy_rows(zoo.reference("llama", name)))))
    assert_matches(llm, "npy", zoo.reference("llama", name))
    assert llm.adapters()[-1].kind == name


@pytest.mark.parametrize("gate_up", [18, 5])
def test_npy_with_fused_modules_in_bfloat16(llm, tmp_path, gate_up):
    torch.manual_seed(0)
    a, q, k, v, up, gate = (0.1 * torch.randn(shape) for shape in [(4, 96), *((n, 4) for n in (96, 48, 48, 170, 170))])
    fused = [(0, 1, a, torch.cat([q, k, v])), (gate_up, 0, a, torch.cat([up, gate]))]
    apart = [(1, 1, a, q), (2, 1, a, k), (3, 1, a, v), (7, 0, a, up), (5, 0, a, gate)]
    llm.load_adapter("fused", write_npy(tmp_path, fused, torch.bfloat16))
    llm.load_adapter("apart", write_npy(tmp_path, [(*row[:2], *(x.bfloat16() for x in row[2:])) for row in apart]))
    torch.testing.assert_close(*llm.score([PROMPT] * 2, ["fused", "apart"]), atol=1e-4, rtol=0)


def test_npy_that_does_not_fit(llm, tmp_path):
    a, b = torch.ones(4, 96), torch.ones(96, 4)
    cases = {"another model": [(1, 0, a, b[:50])], "id 13": [(13, 0, a, b)], "layer 2": [(1, 2, a, b)]}
    for cause, rows in (cases | {"two rows": [(1, 0, a, b)] * 2, "does not fit": [(2, 0, a, b)]}).items():
        with pytest.raises(AdapterError, match=cause):
            llm.load_adapter("npy", write_npy(tmp_path, rows))
    (tmp_path / "model.lora_weights.npy").write_bytes((tmp_path / "model.lora_weights.npy").read_bytes()[:-4])
    with pytest.raises(AdapterError, match="cut short"):
        llm.load_adapter("npy", tmp_path)


def test_a_training_loop_pushes_its_tensors(llm, zoo):
    model = reference(zoo.model("llama"), zoo.adapters("llama")["partial"])
    trained = {key: tensor for key, tensor in model.named_parameters() if "lora_" in key}
    for tensors in (get_peft_model_state_dict(model), trained):
        llm.load_adapter("policy", tensors, replace=True, config=model.peft_config["default"])
        expected = token_logprobs(model, PROMPT)
        for parameter in trained.values():
            parameter.data *= 1.5
        torch.testing.assert_close(torch.tensor(llm.score([PROMPT], "policy")[0]), expected, atol=1e-3, rtol=0)


def test_an_adapter_that_leaves_nothing_for_some_ranks(llm, zoo):
    model = load(zoo.model("llama"))
    bias = model.model.layers[0].mlp.down_proj.bias.data.add_(0.3 * torch.arange(96).sin())
    tensors = {"model.layers.0.mlp.down_proj.bias": bias, "lm_head.weight": model.lm_head.weight}
    llm.load_adapter("bias", tensors, config={"bias": "all"})
    assert_matches(llm, "bias", model)


def test_a_hub_id(llm, zoo, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--tenant--sql", "0" * 40
    shutil.copytree(zoo.adapters("llama")["dora"], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    llm.load_adapter("sql", "tenant/sql")
    assert_matches(llm, "sql", zoo.reference("llama", "dora"))


def test_files_as_people_save_them_may_then_be_removed(llm, zoo, edited):
    folder = edited()
    config = json.dumps(json.loads((folder / "adapter_config.json").read_text()), indent=2).replace("\n", "\r\n")
    (folder / "adapter_config.json").write_bytes(config.encode("utf-8-sig"))
    (folder / "chat_template.jinja").write_bytes("A\r\n{{ messages[0].content }}".encode("utf-8-sig"))
    llm.load_adapter("edited", folder)
    shutil.rmtree(folder)
    assert_matches(llm, "edited", zoo.reference("llama", "lora"))
    (answer,) = llm.chat([{"role": "user", "content": "b"}], SamplingParams(max_tokens=1), "edited")
    assert answer.prompt_token_ids == byte_tokenizer().encode("A\nb")


def test_added_tokens_are_spelled_by_the_adapters_tokenizer(llm, zoo, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<tool>", "<call>", "<done>"])
    tokenizer.save_pretrained(write_variant(zoo.model("llama"), tmp_path, "tokens-added"))
    llm.load_adapter("tools", tmp_path)
    params = SamplingParams(max_tokens=2, temperature=0.8, logprobs=2, logit_bias={VOCABULARY + 1: 100})
    (answer,) = llm.generate("<tool>", params, "tools")
    assert (answer.prompt_token_ids, answer.text) == ([VOCABULARY], "<call><call>")
    assert list(map(len, answer.top_logprobs)) == [2, 2]


def test_the_listing_and_that_copies_of_the_models_own_weights_cost_nothing(llm, zoo, tmp_path):
    llm.load_adapter("head", write_variant(zoo.model("llama"), tmp_path, "head"))
    size = 4 * 8 * (2 * (96 + 32) + 96 + 160)  # rank 0's float32 factors, with the rank padded to 8
    listed = AdapterInfo(
        name="head", kind="lora", rank=4, modules=("v_proj", "lm_head"), size=size, tier="disk", pinned=False
    )
    assert llm.adapters()[-1] == listed
    llm.score([PROMPT], "head")
    assert llm.adapters()[-1].tier == "gpu"

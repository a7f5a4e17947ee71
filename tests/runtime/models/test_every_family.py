"""What every family has beside its answers, on one rank in this process: kernels, quantisation and random weights."""

import functools
import shutil

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from tests.support import quantized as q
from tests.support.models import FAMILIES, all_logprobs, byte_tokenizer, load, random_prompts, reference, write_adapter
from tests.support.scoring import score
from tests.support.variants import write_variant
from tp_runtime import AdapterError, ModelError
from tp_runtime.benchmarking.adapters import write_random_adapter
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import describe_shards
from tp_runtime.options import Options
from tp_runtime.quantizer import Job, quantize

(TOKENS,) = random_prompts([30])
PER_LAYER = "embed_tokens_per_layer"
OWN_OPERATORS = [
    name for name in FAMILIES if name not in ("llama", "llama-tied", "ministral", "mistral", "qwen2", "qwen3")
]
# The others differ from Llama only in ways that quantisation does not see.
OWN_LINEAR_LAYERS = [name for name in FAMILIES if name.startswith(("gemma4", "olmo", "phi", "qwen3_5"))]


@pytest.fixture(scope="module")
def dora(zoo, tmp_path_factory):
    return functools.cache(
        lambda family: write_variant(zoo.model(family), tmp_path_factory.mktemp("dora"), "rslora-dora")
    )


def _with_rounding(model, quantization, adapter):
    """PEFT on rounded weights, with each base layer's input rounded."""
    base, (round_weight, round_input) = load(model), q.AT_LOAD[quantization]
    for module in base.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = round_weight(module.weight.data)
            module.register_forward_pre_hook(lambda _, given: round_input(given[0]))
    return PeftModel.from_pretrained(base, adapter).eval()


@pytest.mark.parametrize("family", OWN_OPERATORS)
def test_the_fused_kernels_give_the_references_answer(kernel_device, zoo, dora, family):
    fused, unfused = (
        score(zoo.model(family), TOKENS, dora(family), engine, kernel_device, decoded=1) for engine in ("cuda", "cpu")
    )
    torch.testing.assert_close(fused, unfused, atol=1e-3, rtol=0)


@pytest.mark.parametrize("quantization", q.AT_LOAD)
@pytest.mark.parametrize("family", OWN_LINEAR_LAYERS)
def test_quantising_at_load_matches_peft_with_the_same_rounding(zoo, dora, family, quantization):
    model, adapter = zoo.model(family), dora(family)
    rounded = all_logprobs(_with_rounding(model, quantization, adapter), TOKENS)
    exact = all_logprobs(PeftModel.from_pretrained(load(model), adapter).eval(), TOKENS)
    ours = score(model, TOKENS, adapter, quantization=quantization)
    # One input that rounds the other way changes every later token, so the first tokens are the closest.
    assert (ours - rounded)[:4].abs().median() < 0.05 * q.distance(rounded, exact)
    assert q.distance(ours, exact) < 1.2 * q.distance(rounded, exact)


@pytest.mark.parametrize("quantization", ["fp8", "w4a8-g128"])
@pytest.mark.parametrize("family", OWN_LINEAR_LAYERS)
def test_the_quantizer_does_as_well_as_quantising_at_load(zoo, tmp_path, family, quantization):
    model = shutil.copytree(zoo.model(family), tmp_path / "model")
    byte_tokenizer().save_pretrained(model)
    (tmp_path / "text.txt").write_text(text := " ".join(map(str, range(200))))
    quantize(Job(str(model), quantization, tmp_path / "text.txt", tmp_path / "out", device="cpu"))
    tokens = byte_tokenizer().encode(text[:100])
    exact, at_load = score(model, tokens), score(model, tokens, quantization=quantization)
    assert 0 < q.distance(score(tmp_path / "out", tokens), exact) < 1.5 * q.distance(at_load, exact)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_weights_take_a_benchmarks_adapter_on_every_linear_module(zoo, tmp_path, family):
    (shard,) = describe_shards(Checkpoint.open(zoo.model(family), dummy=True), Options(), "cpu")
    write_random_adapter(tmp_path, shard.targets, seed=0, rank=4, dora=True)
    linear = [name for name, module in zoo.reference(family).named_modules() if isinstance(module, torch.nn.Linear)]
    saved = {key.partition(".lora_")[0] for key in load_file(tmp_path / "adapter_model.safetensors")}
    assert saved == {f"base_model.model.{name}" for name in linear if name != "lm_head"}
    base, adapted = (score(zoo.model(family), TOKENS, adapter, load_format="dummy") for adapter in (None, tmp_path))
    assert 0 < q.distance(base, adapted) < 1


@pytest.mark.parametrize("family", OWN_LINEAR_LAYERS)
def test_a_whole_state_dict_is_the_same_adapter(zoo, dora, tmp_path, family):
    model, whole = zoo.model(family), shutil.copytree(dora(family), tmp_path / "whole")
    state = reference(model, whole).state_dict()
    save_file({key: tensor.clone() for key, tensor in state.items()}, whole / "adapter_model.safetensors")
    assert torch.equal(score(model, TOKENS, whole), score(model, TOKENS, dora(family)))


@pytest.mark.parametrize(
    "config",
    [dict(target_modules=[PER_LAYER], use_dora=True), dict(target_modules=["o_proj"], modules_to_save=[PER_LAYER])],
)
def test_adapters_on_gemma_4s_second_embedding(zoo, tmp_path, config):
    model, adapter = zoo.model("gemma4"), write_adapter(zoo.model("gemma4"), tmp_path, **config)
    theirs = all_logprobs(reference(model, adapter), TOKENS)
    torch.testing.assert_close(score(model, TOKENS, adapter), theirs, atol=1e-3, rtol=0)


def test_added_tokens_without_rows_in_that_embedding_are_refused(zoo, tmp_path):
    """PEFT would draw the rows at random whenever it loads them."""
    with pytest.raises(AdapterError, match=f"{PER_LAYER} in modules_to_save"):
        score(zoo.model("gemma4"), TOKENS, write_variant(zoo.model("gemma4"), tmp_path, "saved-added"))


@pytest.mark.parametrize("shape", ["gemma3-12b", "gemma4-12b", "gemma4-e4b"])
def test_a_published_shape_has_transformers_parameters(request, shape):
    folder = request.config.rootpath / "benchmarks/shapes" / shape
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    (shard,) = describe_shards(Checkpoint.open(folder, dummy=True), Options(), "cuda")
    ours = {f"{target.name}.weight": target.shape for target in shard.targets[:-1]}
    assert ours == {name: parameter.shape for name, parameter in theirs.named_parameters()}


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "relu"}, "hidden_activation='relu'"),
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block=True .* mixture of experts"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config .* intermediate_size"),
        ("granite", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config .* skip"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("ministral3", {"rope_parameters": {"rope_type": "default"}}, "llama_4_scaling_beta"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
    ],
)
def test_what_a_family_cannot_run_is_refused_by_name(zoo, family, changes, named):
    with pytest.raises(ModelError, match=named):
        describe_shards(Checkpoint.open(zoo.model(family), hf_overrides=changes), Options(), "cpu")

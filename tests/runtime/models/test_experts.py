"""Mixtures of experts in this process: the forms of their checkpoints and adapters, routing and quantisation."""

import functools

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

from tests.support import quantized as q
from tests.support.expert_files import WEIGHTS, edited, write_block_fp8, write_mxfp4, written
from tests.support.models import (
    all_logprobs,
    load,
    random_prompts,
    reference,
    tiny_config,
    token_logprobs,
    write_adapter,
)
from tests.support.scoring import CPU, read_adapter, score
from tests.support.unfused import unfuse
from tests.support.variants import variant_reference, write_variant
from tp_plugins.moe import FusedMoe
from tp_runtime import LLM, AdapterError, ConfigError, ModelError
from tp_runtime.benchmarking.adapters import write_random_adapter
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import describe_shards
from tp_runtime.options import Options
from tp_runtime.quantizer import Job, quantize
from tp_workers.runner.model_runner import load_weights
from tp_workers.weights.loaders import Context
from tp_workers.weights.sources import Files

(TOKENS,) = random_prompts([30])
LAYER = "base_model.model.model.layers.1.mlp.experts"


@pytest.fixture(scope="module")
def variant(zoo, tmp_path_factory):
    return functools.cache(lambda family, name: write_variant(zoo.model(family), tmp_path_factory.mktemp(name), name))


def _assert_matches(ours, theirs):
    torch.testing.assert_close(ours, all_logprobs(theirs, TOKENS), atol=1e-3, rtol=0)


def _assert_ranks_hold(model, expected, **options):
    """The experts of layer 1 on 3 uneven ranks, put together, are those of the `expected` model."""
    parts = []
    for shard in describe_shards(Checkpoint.open(model), Options(tensor_parallel_size=3, **options), "cpu"):
        stored = load_weights(shard, Context(CPU, Files(), {}), lambda loaded: None)
        target = next(target for target in shard.targets if target.experts and ".1." in target.name)
        inputs = {role: stored[value] for role, value in target.weights.items()}
        gate_up, down = (target.gemm.dense(inputs, role, slice(None)) for role in ("gate_up", "down"))
        parts.append((*gate_up.chunk(2, 1), down.mT))
    experts = expected.model.layers[1].mlp.experts
    for name, ours in zip(("gate_proj", "up_proj", "down_proj"), zip(*parts, strict=True), strict=True):
        theirs = torch.stack([expert[name].weight for expert in experts])
        torch.testing.assert_close(torch.cat(ours, 1), theirs.mT if name == "down_proj" else theirs)


@pytest.mark.parametrize("family", ["gemma4-moe", "gpt_oss", "qwen3_5_moe"])
def test_the_fused_kernels_give_the_references_answer(kernel_device, zoo, variant, family):
    fused, unfused = (
        score(zoo.model(family), TOKENS[:8], variant(family, "parameters"), engine, kernel_device, decoded=1)
        for engine in ("cuda", "cpu")
    )
    torch.testing.assert_close(fused, unfused, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_checkpoint_with_fused_tensors(zoo, tmp_path, family):
    assert any(".experts.0." in key for key in load_file(zoo.model(family) / WEIGHTS))
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(written(family, tmp_path, fused=True) / WEIGHTS)
    _assert_matches(score(tmp_path, TOKENS), zoo.reference(family))
    _assert_ranks_hold(tmp_path, unfuse(load(tmp_path)))


def test_every_token_on_one_expert_and_the_others_idle(kernel_device, zoo, variant, tmp_path):
    def favour(tensors):
        return {
            key: value + 100 * (torch.arange(5) == 3) if "router.bias" in key else value
            for key, value in tensors.items()
        }

    model, adapter = (
        edited(zoo.model("gpt_oss"), tmp_path, favour, num_experts_per_tok=1),
        variant("gpt_oss", "parameters"),
    )
    for engine in ("cpu", "cuda"):
        _assert_matches(score(model, TOKENS, adapter, engine, kernel_device), reference(model, adapter))


@pytest.mark.parametrize(
    "config",
    [
        dict(target_modules=[], target_parameters=["experts.down_proj"]),
        dict(target_modules=[], target_parameters=["1.mlp.experts.gate_up_proj", "q_proj.weight"], use_rslora=True),
        dict(
            target_modules=["gate"],
            target_parameters=["gate_up_proj", "down_proj"],
            rank_pattern={"experts.down_proj": 3, "gate.weight": 2},
            alpha_pattern={"gate_up_proj": 5, "gate": 100},
        ),
    ],
)
def test_target_parameters(zoo, tmp_path, config):
    model, adapter = zoo.model("mixtral"), write_adapter(zoo.model("mixtral"), tmp_path, **config)
    _assert_matches(score(model, TOKENS, adapter), reference(model, adapter))


def test_an_older_mixtral_adapter_is_what_peft_converts_it_to(zoo, tmp_path):
    def rename(tensors):
        return {
            functools.reduce(lambda key, pair: key.replace(*pair), names.items(), key): value
            for key, value in tensors.items()
        }

    model, names = (
        zoo.model("mixtral"),
        {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
    )
    (shard,) = describe_shards(Checkpoint.open(model), Options(), "cpu")
    write_random_adapter(tmp_path / "new", shard.targets, seed=0, rank=4, dora=False)
    targets = ["q_proj", "k_proj", "v_proj", "o_proj", "gate", "w1", "w2", "w3"]
    adapter = edited(tmp_path / "new", tmp_path / "old", rename, target_modules=targets, lora_alpha=200)
    _assert_matches(score(model, TOKENS, adapter), reference(model, adapter))
    assert q.distance(score(model, TOKENS, adapter), score(model, TOKENS)) > 0.02


def test_lora_on_some_experts(zoo, variant):
    model, adapter = zoo.model("qwen3_moe"), variant("qwen3_moe", "some-experts")
    _assert_matches(score(model, TOKENS, adapter), variant_reference(model, adapter, "some-experts"))


def test_both_forms_come_back_from_host_memory(ray_session, zoo, variant):
    model, names = zoo.model("qwen3_moe"), ["parameters", "each-expert-dora"]
    with LLM(model, 2, engine="cpu", max_loras=1, max_model_len=64, num_gpu_blocks_override=2) as llm:
        for name in names:
            llm.load_adapter(name, variant("qwen3_moe", name))
        first = [llm.score([TOKENS], name)[0] for name in names]
        assert {info.name: info.tier for info in llm.adapters()} == dict(zip(names, ("host", "gpu"), strict=True))
        assert [llm.score([TOKENS], name)[0] for name in names] == first
    for name, ours in zip(names, first, strict=True):
        theirs = token_logprobs(variant_reference(model, variant("qwen3_moe", name), name), TOKENS)
        torch.testing.assert_close(torch.tensor(ours), theirs, atol=1e-3, rtol=0)


def _without(text):
    return lambda tensors: {key: value for key, value in tensors.items() if text not in key}


def _with(key, *shape):
    return lambda tensors: tensors | {f"{LAYER}.{key}": torch.zeros(shape)}


@pytest.mark.parametrize(
    ("name", "edit", "config", "named"),
    [
        ("each-expert-dora", _without("experts.2."), {}, "DoRA on only 4 of the 5"),
        ("each-expert-dora", _without("2.up_proj.lora_B"), {}, "2.up_proj lacks its lora_B"),
        ("each-expert-dora", None, {"alpha_pattern": {"2.up_proj": 1}}, "differ in rank, alpha or dtype"),
        ("each-expert-dora", None, {"exclude_modules": ["2.up_proj"]}, "2.up_proj.* left unused"),
        ("some-experts", _with("5.up_proj.lora_A.weight", 4, 96), {}, "5.up_proj.* fits no module"),
        ("some-experts", _with("1.up_proj.lora_B.bias", 72), {}, "no lora_bias"),
        ("parameters", _with("base_layer.down_proj_bias", 5, 96), {}, "saved bias"),
        ("parameters", _with("lora_A.weight", 20, 96), {}, r"has the shape \(20, 96\)"),
        ("parameters", None, {"use_dora": True}, "use_dora"),
        ("parameters", None, {"target_parameters": ["down_proj", "gate.weight"]}, "base_layer.* left unused"),
        ("parameters", None, {"rank_pattern": {"down_proj": 1000}}, "max_lora_rank"),
    ],
)
def test_adapters_that_are_refused(zoo, variant, tmp_path, name, edit, config, named):
    adapter = edited(variant("qwen3_moe", name), tmp_path, edit, **config)
    with pytest.raises(AdapterError, match=named), read_adapter(zoo.model("qwen3_moe"), adapter):
        pass


def test_fp8_at_load(zoo):
    model = zoo.model("qwen3_moe")
    rounded = unfuse(load(model))
    for module in rounded.model.layers[1].mlp.experts.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = q.AT_LOAD["fp8"][0](module.weight.data)
    _assert_ranks_hold(model, rounded, quantization="fp8")


@pytest.mark.parametrize("fused", [False, True])
def test_block_scaled_fp8_files_with_dora(tmp_path, fused):
    model, rounded = write_block_fp8(tmp_path, fused)
    _assert_ranks_hold(model, unfuse(load(rounded)))
    adapter = write_variant(rounded, tmp_path / "adapter", "each-expert-dora")
    _assert_matches(score(model, TOKENS, adapter), variant_reference(rounded, adapter, "each-expert-dora"))


def test_mxfp4_is_what_transformers_unpacks(tmp_path):
    model, unpacked = write_mxfp4(tmp_path)
    _assert_ranks_hold(model, unfuse(load(unpacked)))
    adapter = write_variant(unpacked, tmp_path / "adapter", "parameters")
    _assert_matches(score(model, TOKENS, adapter), PeftModel.from_pretrained(load(unpacked), adapter))
    assert score(model, TOKENS, load_format="dummy").isfinite().all()


@pytest.mark.parametrize(
    ("family", "changes", "options", "named"),
    [
        ("mixtral", {}, {"quantization": "w4a16"}, "not supported for experts"),
        ("mixtral", {}, {"quantization": "w4a8"}, "not supported for experts"),
        ("gpt_oss", {}, {"quantization": "fp8"}, "not supported for experts"),
        ("mixtral", {"quantization_config": {"quant_method": "mxfp4"}}, {}, "only for gpt_oss"),
        ("mixtral", {"num_experts_per_tok": 6}, {}, "6 experts"),
        ("gpt_oss", {"num_local_experts": 4}, {}, "config.json has 4 experts"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, {}, "decoder_sparse_step"),
        ("qwen3_moe", {}, {"tensor_parallel_size": 4}, "fill only 3 ranks"),
    ],
)
def test_models_that_are_refused(zoo, family, changes, options, named):
    with pytest.raises((ModelError, ConfigError), match=named):
        describe_shards(Checkpoint.open(zoo.model(family), hf_overrides=changes), Options(**options), "cpu")


def test_the_quantizer_refuses_experts(zoo, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(200))))
    with pytest.raises(ModelError, match="mixture of experts"):
        quantize(Job(str(zoo.model("mixtral")), "fp8", tmp_path / "text.txt", tmp_path / "out", device="cpu"))


def test_random_weights_route_evenly_in_every_layer(tmp_path, monkeypatch):
    def counted(self, inputs):
        chosen, weights = route(self, inputs)
        loads.append(chosen.flatten().bincount(minlength=16))
        return chosen, weights

    loads, route = [], FusedMoe.route
    monkeypatch.setattr(FusedMoe, "route", counted)
    shape = dict(hidden_size=1024, head_dim=128, num_hidden_layers=6, moe_intermediate_size=8, num_experts=16)
    tiny_config("qwen3_moe", num_experts_per_tok=4, **shape).save_pretrained(tmp_path)
    score(tmp_path, list(range(200)), load_format="dummy")
    assert len(loads) == 6 and torch.stack(loads).min() >= 25  # of 50 on average


@pytest.mark.parametrize("shape", ["gpt-oss-20b", "qwen3-30b-a3b"])
def test_a_published_shape_has_transformers_parameters(request, shape):
    folder, layers = request.config.rootpath / "benchmarks/shapes" / shape, {"num_hidden_layers": 2}
    layers |= {"quantization_config": None, "layer_types": None} if shape == "gpt-oss-20b" else {}
    checkpoint = Checkpoint.open(folder, dummy=True, hf_overrides=layers)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(checkpoint.config.hf)
    (shard,) = describe_shards(checkpoint, Options(), "cuda")
    specs = [spec for loader in shard.weights.values() for role, spec in loader.specs().items() if role != "angles"]
    assert sum(spec.nbytes for spec in specs) == 2 * theirs.num_parameters()

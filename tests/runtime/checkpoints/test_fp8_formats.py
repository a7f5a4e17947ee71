import json

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams

from tests.support import quantized as q
from tests.support.models import all_logprobs, load, random_prompts
from tp_plugins.errors import ConfigError, ModelError

(TOKENS,) = random_prompts([40])
UP = "model.layers.0.mlp.up_proj"
INPUT_SCALE = torch.tensor(0.006)  # small enough that some inputs saturate
ROUNDINGS = {
    "static": lambda name, x: q.fp8(x, INPUT_SCALE).float() * INPUT_SCALE,
    "token": lambda name, x: q.round_fp8(x),
    "group": lambda name, x: q.round_fp8_groups(x),
    "none": None,
}


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    return q.write_model(tmp_path_factory.mktemp("ragged"), 200, 300)


def extremes(weight, block):
    """The largest magnitude in each block."""
    return torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]


def in_fp8(folder, block, scale_name="weight_scale", shape=lambda scales: scales, input_name=None):
    """Each module's tensors, and the weight that they stand for. 0 in `block` stands for a whole side."""
    modules, real = {}, {}
    for name, module in q.linears(load(folder)).items():
        weight = module.weight.data
        sides = [side or size for side, size in zip(block, weight.shape, strict=True)]
        scales = torch.exp2((extremes(weight, sides) / 448).log2().ceil() + torch.randint(2, ()))
        each = scales.repeat_interleave(sides[0], 0).repeat_interleave(sides[1], 1)[: len(weight), : weight.shape[1]]
        modules[name] = {"weight": q.fp8(weight, each), scale_name: shape(scales)}
        modules[name] |= {input_name: INPUT_SCALE.clone()} if input_name else {}
        real[name] = modules[name]["weight"].float() * each
    return modules, real


def assert_loads_as(folder, original, real, activations):
    for ranks in (1, 3):
        torch.testing.assert_close(q.held_weights(folder, ranks), real)
    rounded, exact = (
        all_logprobs(q.dequantized(original, real, how), TOKENS) for how in (ROUNDINGS[activations], None)
    )
    assert q.distance(q.local_logprobs(folder, TOKENS), rounded) <= 1e-5 + 0.2 * q.distance(rounded, exact)


@pytest.mark.parametrize(
    ("preset", "activations"), [("FP8", "static"), ("FP8_DYNAMIC", "token"), ("FP8_BLOCK", "group")]
)
def test_what_compressed_tensors_writes_matches_its_dequantised_model(tmp_path, preset, activations):
    original, folder = q.write_model(tmp_path / "original", 256, 384), tmp_path / "fp8"
    model, scheme, real = load(original), preset_name_to_scheme(preset, ["Linear"]), {}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for name, module in q.linears(model).items():
        weight = module.weight.data
        block = {"FP8": weight.shape, "FP8_DYNAMIC": (1, weight.shape[1]), "FP8_BLOCK": (128, 128)}[preset]
        scale, _ = calculate_qparams(-extremes(weight, block), extremes(weight, block), scheme.weights)
        module.weight_scale.data.copy_(scale.reshape(module.weight_scale.shape))
        if activations == "static":
            module.input_scale.data.fill_(INPUT_SCALE)
        real[name] = fake_quantize(weight, module.weight_scale.data, None, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    assert q.linears(model)[UP].weight.dtype == q.FP8
    assert_loads_as(folder, original, real, activations)


def plain(**settings):
    return {"quant_method": "fp8", **settings}


def compressed(weights=(), inputs=None, targets=("Linear",), **settings):
    rounding = {"num_bits": 8, "type": "float", "strategy": "channel"}
    group = {"targets": targets, "weights": rounding | dict(weights), "input_activations": inputs and rounding | inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **settings}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


STATIC, BLOCKS = plain(activation_scheme="static"), plain(weight_block_size=[128, 128])
FORMATS = {
    "plain": (STATIC, "static", ((0, 0), "weight_scale", torch.squeeze, "input_scale")),
    "transformers": (STATIC, "static", ((0, 0), "weight_scale_inv", torch.squeeze, "activation_scale")),
    "plain by channel": (plain(), "token", ((1, 0),)),
    "fine-grained": (BLOCKS, "group", ((128, 128), "weight_scale_inv")),
    "ue8m0": (BLOCKS, "group", ((128, 128), "weight_scale_inv", lambda scales: (scales.log2() + 127).byte())),
    "modelopt": (modelopt("FP8"), "static", ((0, 0), "weight_scale", torch.squeeze, "input_scale")),
    "modelopt by channel": (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "token", ((1, 0), "weight_scale", torch.squeeze)),
    "modelopt by block": (modelopt("fp8_pb_wo"), "none", ((128, 128), "weight_scale", lambda s: s[:, None, :, None])),
    "weights only": (compressed(targets=["re:.*_proj"]), "none", ((1, 0), "weight_scale", torch.Tensor.bfloat16)),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_published_format_loads_by_itself(tmp_path, ragged, name):
    settings, activations, layout = FORMATS[name]
    modules, real = in_fp8(ragged, *layout)
    assert_loads_as(q.save_checkpoint(tmp_path, ragged, modules, settings), ragged, real, activations)


def test_modelopts_own_settings_file_with_a_layer_left_alone_and_one_not_yet_rounded(tmp_path, ragged):
    modules, real = in_fp8(ragged, (0, 0), input_name="input_scale")
    weights, down = q.linears(load(ragged)), "model.layers.0.mlp.down_proj"
    del modules[down]
    real[down], modules[UP]["weight"] = weights[down].weight.data, weights[UP].weight.data
    q.save_checkpoint(tmp_path, ragged, modules)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "exclude_modules": [down]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings), "utf-8-sig")
    torch.testing.assert_close(q.held_weights(tmp_path, 2), real)


@pytest.mark.parametrize("role", ["weight_scale", "input_scale"])
@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (None, "no tensor"),
        (torch.tensor(0.0), "above zero"),
        (torch.tensor(-1.0), "above zero"),
        (torch.tensor(torch.nan), "NaN"),
        (torch.tensor(torch.inf), "infinity"),
        (torch.ones(7), r"shape \(7,\)"),
        (torch.tensor(1), "int64"),
    ],
)
def test_a_bad_scale_is_named(tmp_path, ragged, role, value, complaint):
    modules, _ = in_fp8(ragged, (0, 0), input_name="input_scale")
    modules[UP] = {name: x for name, x in (modules[UP] | {role: value}).items() if x is not None}
    with pytest.raises(ModelError, match=complaint) as caught:
        q.held_weights(q.save_checkpoint(tmp_path, ragged, modules, STATIC), 1)
    assert f"{UP}.{role}" in str(caught.value)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda tensors: {"weight": tensors["weight"].to(torch.float8_e5m2)}, "weight .* is float8_e5m2"),
        (lambda tensors: {"weight": (tensors["weight"].float() * torch.nan).to(q.FP8)}, "weight holds NaN"),
        (lambda tensors: {"pre_quant_scale": torch.ones(200)}, "pre_quant_scale"),
    ],
)
def test_a_bad_weight_is_named(tmp_path, ragged, change, complaint):
    modules, _ = in_fp8(ragged, (1, 0))
    modules[UP] |= change(modules[UP])
    with pytest.raises(ModelError, match=f"{UP}.{complaint}"):
        q.held_weights(q.save_checkpoint(tmp_path, ragged, modules, plain()), 1)


def test_fused_layers_must_be_quantised_alike(tmp_path, ragged):
    modules, _ = in_fp8(ragged, (1, 0))
    del modules[UP]
    with pytest.raises(ModelError, match=f"{UP}.weight is unquantised"):
        q.shards(q.save_checkpoint(tmp_path, ragged, modules, plain()), 1)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised with bitsandbytes"),
        ({"load_in_4bit": True}, "quantised with bitsandbytes"),
        ({"quant_method": "hqq"}, "unknown quant_method 'hqq'"),
        (modelopt("NVFP4"), "q_proj.weight .* uses ModelOpt's NVFP4"),
        (plain(activation_scheme="odd"), "q_proj.weight .* uses the activation_scheme 'odd'"),
        (plain(weight_block_size=[64, 64]), r"q_proj.weight .* uses FP8 blocks of \[64, 64\]"),
        (plain(weight_block_size="big"), "settings .* are invalid"),
        (compressed({"type": "int", "num_bits": 4}), "q_proj.weight .* uses int4 weights"),
        (compressed({"symmetric": False}), "q_proj.weight .* uses asymmetric"),
        (compressed({"strategy": "attn_head"}), "q_proj.weight .* strategy 'attn_head'"),
        (compressed(inputs={"strategy": "token"}), "q_proj.weight .* 'token' with dynamic=False"),
        (compressed(targets=["re:("]), "settings .* are invalid"),
        (compressed(targets=["lm_head"]), "q_proj.weight .* does not list"),
        (compressed(transform_config={"config_groups": {"u": {"apply": [{"location": "input"}]}}}), "at run time"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, ragged, settings, complaint):
    with pytest.raises(ModelError, match=complaint):
        q.shards(q.save_checkpoint(tmp_path, ragged, in_fp8(ragged, (1, 0))[0], settings), 1)


def test_options_that_contradict_the_checkpoint_are_refused(tmp_path, ragged):
    folder = q.save_checkpoint(tmp_path, ragged, in_fp8(ragged, (1, 0))[0], plain())
    assert q.shards(folder, 1, quantization="fp8") == q.shards(folder, 1)
    with pytest.raises(ConfigError, match="already fp8"):
        q.shards(folder, 1, quantization="w4a8")
    with pytest.raises(ConfigError, match="not in FP8"):
        q.shards(ragged, 1, fp8_route="general")

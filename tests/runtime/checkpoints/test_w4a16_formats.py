import json

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams

from tests.support import quantized as q
from tests.support import w4a16 as w
from tests.support.models import all_logprobs, load, random_prompts
from tp_plugins.errors import ConfigError, ModelError
from tp_plugins.w4a16_gemm import W4A16Gemm
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import describe_shards
from tp_runtime.options import Options
from tp_workers.weights.matrices import w4a16 as matrices

(TOKENS,) = random_prompts([40])
UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
AWQ, GPTQ = {"quant_method": "awq", "bits": 4, "version": "gemm"}, {"quant_method": "gptq", "bits": 4}
BY_GPTQMODEL = {"checkpoint_format": "gptq", "meta": {"quantizer": ["gptqmodel:2.2.0"]}}


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    """On 3 ranks, shards start inside words and inside groups."""
    return q.write_model(tmp_path_factory.mktemp("ragged"), 200, 170)


def assert_loads_as(folder, original, real):
    for ranks in (1, 3):
        torch.testing.assert_close(q.held_weights(folder, ranks), real, rtol=2e-6, atol=0)
    theirs = all_logprobs(q.dequantized(original, real), TOKENS)
    torch.testing.assert_close(q.local_logprobs(folder, TOKENS), theirs, rtol=0, atol=1e-4)


def test_the_writers_here_pack_as_autoawq_and_autogptq_do():
    """The words are those that AutoAWQ 0.2.9 and AutoGPTQ 0.7.1 made of these codes."""
    index = torch.arange(32)
    given = (7 * index + 3 * index[:, None]) % 16, torch.ones(32, 1), index[:, None] % 15 + 1, index // 32
    words = [word for one in (w.awq(*given), w.gptq(*given)) for word in (one["qweight"][1, 1], one["qzeros"][0, 0])]
    assert [int(word) & 0xFFFFFFFF for word in words] == [0x4E821B5F, 0x86427531, 0xC5E7092B, 0x76543210]


@pytest.mark.parametrize(
    ("writer", "settings", "group_size", "act_order", "dtype"),
    [
        (w.awq, AWQ, 128, False, torch.float16),
        (w.awq, AWQ | {"version": "GEMM", "group_size": 64, "modules_to_not_convert": None}, 64, False, torch.bfloat16),
        (w.awq, AWQ | {"group_size": -1}, -1, False, torch.float16),
        (w.gptq, GPTQ | {"group_size": -1, "desc_act": True}, -1, True, torch.float16),
        (w.gptq, GPTQ | {"quant_method": "GPTQ", "group_size": 32, "desc_act": True}, 32, True, torch.float16),
        (w.gptq_v2, GPTQ | {"checkpoint_format": "gptq_v2", "group_size": 16}, 16, False, torch.float16),
        (w.gptqmodel, GPTQ | BY_GPTQMODEL | {"desc_act": True}, 128, True, torch.bfloat16),
        (w.pack_quantized, w.compressed(actorder="group"), 128, True, torch.bfloat16),
        (w.pack_quantized, w.compressed(targets=[r"re:model\.language_model\."]), 128, False, torch.float32),
    ],
)
def test_each_format_gives_its_dequantised_model(
    tmp_path, monkeypatch, ragged, writer, settings, group_size, act_order, dtype
):
    monkeypatch.setattr(matrices, "_RUN_CODES", 5000)
    modules, real = w.modules_of(ragged, writer, group_size, act_order, dtype)
    assert_loads_as(q.save_checkpoint(tmp_path, ragged, modules, settings), ragged, real)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [("W4A16", {}), ("W4A16_ASYM", {"group_size": 32}), ("W4A16_ASYM", {"strategy": "channel", "group_size": None})],
)
def test_what_compressed_tensors_writes_matches_its_dequantised_model(tmp_path, preset, changes):
    original, folder = q.write_model(tmp_path / "original", 256, 384), tmp_path / "int4"
    model, scheme, real = load(original), preset_name_to_scheme(preset, ["Linear"]), {}
    scheme.weights = scheme.weights.model_copy(update=changes)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head", DOWN]))
    for name, module in q.linears(model).items():
        real[name] = weight = module.weight.data
        if name != DOWN:
            groups = weight.unflatten(1, (module.weight_scale.shape[1], -1))
            scale, zero = calculate_qparams(*groups.aminmax(dim=2), scheme.weights)
            module.weight_scale.data.copy_(scale)
            if not scheme.weights.symmetric:
                module.weight_zero_point.data.copy_(zero)
            real[name] = fake_quantize(weight, scale, zero, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    assert f"{UP}.weight_packed" in Checkpoint.open(folder).tensors
    assert_loads_as(folder, original, real)


def test_early_compressed_tensors_zero_points_are_not_packed(tmp_path, ragged):
    def writer(codes, scales, zeros, g_idx):
        return w.pack_quantized(codes, scales, zeros, g_idx) | {"weight_zero_point": (zeros - 8).to(torch.int8)}

    modules, real = w.modules_of(ragged, writer)
    assert_loads_as(q.save_checkpoint(tmp_path, ragged, modules, w.compressed()), ragged, real)


def test_gptq_modules_may_have_their_own_group_size_or_stay_unquantised(tmp_path, ragged):
    (modules, real), (finer, finer_real) = w.modules_of(ragged, w.gptq), w.modules_of(ragged, w.gptq, 32)
    modules[UP], real[UP], real[DOWN] = finer[UP], finer_real[UP], q.linears(load(ragged))[DOWN].weight.data
    del modules[DOWN]
    settings = GPTQ | {"dynamic": {"+:.*up_proj": {"bits": 4, "group_size": 32}, "-:.*down_proj": {}}}
    assert_loads_as(q.save_checkpoint(tmp_path, ragged, modules, settings), ragged, real)


@pytest.mark.parametrize(
    ("file", "writer", "settings"),
    [
        ("quantize_config.json", w.gptq, {"bits": 4, "group_size": 64, "desc_act": False, "model_name_or_path": None}),
        ("quant_config.json", w.awq, {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_early_checkpoints_keep_their_settings_beside_config_json(tmp_path, ragged, file, writer, settings):
    modules, real = w.modules_of(ragged, writer, 64)
    for tensors in modules.values():
        tensors.pop("g_idx", None)
    folder = q.save_checkpoint(tmp_path, ragged, modules)
    with pytest.raises(ModelError, match=r"AWQ or GPTQ \(it has the tensor .*qzeros\), but neither"):
        Checkpoint.open(folder)
    (folder / file).write_text(json.dumps(settings))
    assert_loads_as(folder, ragged, real)
    assert Checkpoint.open(folder).changed_basis == (writer is w.awq)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (GPTQ | {"bits": 8}, "GPTQ and has 8-bit weights"),
        (GPTQ | {"dynamic": {".*mlp.*": {"bits": 3}}}, "GPTQ and has 3-bit weights"),
        (GPTQ | {"checkpoint_format": "marlin"}, "packing 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "packing 'marlin'"),
        (GPTQ | {"format": "bitblas"}, "packing 'bitblas'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"group_size": 0}, "group_size 0"),
        (GPTQ | {"group_size": "big"}, "settings .* are invalid"),
        (GPTQ | {"lm_head": True}, "quantised lm_head"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (AWQ | {"bits": 3}, "AWQ and has 3-bit weights"),
        (AWQ | {"version": "GEMV"}, "packing 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "packing 'llm-awq'"),
        (w.compressed(num_bits=8), "uses int8 weights|uses asymmetric int8 weights"),
        (w.compressed(type="float", symmetric=True), "uses float4 weights"),
        (w.compressed({"num_bits": 8}), "int4 weights with quantised activations"),
        (w.compressed(strategy="tensor"), "strategy 'tensor'"),
        (w.compressed(group_size=None), "group_size None"),
    ],
)
def test_other_widths_and_packings_are_refused_by_name(tmp_path, ragged, settings, complaint):
    folder = q.save_checkpoint(tmp_path, ragged, w.modules_of(ragged, w.pack_quantized)[0], settings)
    for dummy in (False, True):
        with pytest.raises(ModelError, match=complaint):
            describe_shards(Checkpoint.open(folder, dummy), Options(), "cpu")


@pytest.mark.parametrize(
    ("role", "damage", "complaint"),
    [
        ("qweight", lambda tensor: tensor.repeat(2, 1), f"{UP}.qweight .* has shape"),
        ("qzeros", None, f"has no tensor {UP}.qzeros"),
        ("g_idx", None, f"has no tensor {UP}.g_idx"),
        ("g_idx", lambda tensor: tensor + 1, f"{UP}.g_idx names groups outside"),
        ("g_idx", lambda tensor: tensor.flip(0), f"share one act-order, but the g_idx of .*{UP}"),
        ("scales", lambda tensor: tensor / 0, f"{UP}.scales holds NaN or infinity"),
    ],
)
def test_damaged_tensors_are_refused_by_name(tmp_path, ragged, role, damage, complaint):
    modules, _ = w.modules_of(ragged, w.gptq, 32, act_order=True)
    tensor = modules[UP].pop(role)
    modules[UP] |= {role: damage(tensor)} if damage else {}
    with pytest.raises(ModelError, match=complaint):
        q.held_weights(q.save_checkpoint(tmp_path, ragged, modules, GPTQ | {"group_size": 32, "desc_act": True}), 1)


def test_a_quantised_head_and_a_contradicting_option_are_refused(tmp_path, ragged):
    modules, _ = w.modules_of(ragged, w.awq)
    with pytest.raises(ConfigError, match="already w4a16"):
        q.shards(q.save_checkpoint(tmp_path, ragged, modules, AWQ), 1, quantization="fp8")
    with pytest.raises(ModelError, match=r"lm_head\.qweight, but only the decoder's"):
        q.shards(q.save_checkpoint(tmp_path, ragged, modules | {"lm_head": modules[UP]}, AWQ), 1)


@pytest.mark.parametrize(
    ("writer", "settings", "group_size", "act_order"),
    [
        (w.awq, AWQ | {"group_size": 64}, 64, False),
        (w.gptq, GPTQ | {"desc_act": True}, 128, True),
        (w.pack_quantized, w.compressed(strategy="channel"), -1, False),
    ],
)
def test_random_weights_take_the_layout_that_config_json_declares(tmp_path, writer, settings, group_size, act_order):
    original = q.write_model(tmp_path / "original", 256, 384)
    modules, _ = w.modules_of(original, writer, group_size, act_order)
    folder = q.save_checkpoint(tmp_path / "int4", original, modules, settings)
    stored, random = (describe_shards(Checkpoint.open(folder, dummy), Options(), "cpu")[0] for dummy in (False, True))
    assert {name: one.specs() for name, one in random.weights.items()} == {
        name: one.specs() for name, one in stored.weights.items()
    }
    assert q.local_logprobs(folder, TOKENS, load_format="dummy").isfinite().all()


def test_only_act_order_and_groups_cut_off_the_grid_need_their_input_reordered(tmp_path):
    original = q.write_model(tmp_path / "original", 128, 2176)
    for act_order in (False, True):
        folder, _ = w.write_gptq(tmp_path / "int4", original, act_order=act_order)
        for shard in q.shards(folder, 4):  # in down_proj, a rank has 8 or 9 halves of groups
            (down,) = (target for target in shard.targets if target.name == DOWN)
            assert isinstance(down.gemm, W4A16Gemm) and ("order" in down.weights) == act_order

"""What Gated DeltaNet adds to the tests that every family has."""

import pytest
import torch
from peft import PeftModel

from tests.support import quantized as q
from tests.support.models import all_logprobs, load, random_prompts, write_adapter
from tests.support.scoring import read_adapter, score
from tests.support.variants import write_variant
from tp_runtime import AdapterError, ConfigError, ModelError
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import describe_shards
from tp_runtime.options import Options

(TOKENS,) = random_prompts([20])


def test_a_quantised_checkpoint_may_leave_the_gates_unquantised(kernel_device, zoo, tmp_path):
    original, modules = zoo.model("qwen3_5"), {}
    model, adapter = load(original), write_variant(original, tmp_path / "adapter", "rslora-dora")
    for name, module in model.named_modules():
        if name.endswith(("in_proj_qkv", "in_proj_z", "out_proj")):
            scale = module.weight.data.abs().amax(1, keepdim=True) / 448
            modules[name] = {"weight": q.fp8(module.weight.data, scale), "weight_scale": scale}
            module.weight.data = modules[name]["weight"].float() * scale
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
    targets = ["re:.*in_proj_qkv", "re:.*in_proj_z", "re:.*out_proj"]
    settings = {"quant_method": "compressed-tensors", "config_groups": {"0": {"targets": targets, "weights": weights}}}
    folder = q.save_checkpoint(tmp_path / "fp8", original, modules, settings)
    expected = all_logprobs(PeftModel.from_pretrained(model, adapter).eval(), TOKENS)
    ours = score(folder, TOKENS, adapter, "cuda", kernel_device, decoded=1)
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["in_proj_z"], "modules_to_save": ["conv1d"]},
        {"target_modules": ["conv1d"], "r": 208},  # PEFT wants a multiple of the channels
    ],
)
def test_an_adapter_of_the_convolution_is_refused_by_name(zoo, tmp_path, config):
    model = zoo.model("qwen3_5")
    with pytest.raises(AdapterError, match="conv1d"), read_adapter(model, write_adapter(model, tmp_path, **config)):
        pass


@pytest.mark.parametrize(
    ("changes", "error", "named"),
    [
        ({"linear_key_head_dim": 256}, ModelError, "linear_key_head_dim is 256"),
        ({"linear_conv_kernel_dim": 0}, ModelError, "linear_conv_kernel_dim is 0"),
        ({"linear_num_key_heads": 4}, ModelError, "multiple of linear_num_key_heads"),
        ({"hidden_act": "gelu_new"}, ModelError, "hidden_act='gelu_new'"),
        ({"linear_num_value_heads": 2}, ConfigError, "linear_num_value_heads is only 2"),
    ],
)
def test_shapes_that_cannot_run_are_refused_by_name(zoo, changes, error, named):
    checkpoint = Checkpoint.open(zoo.model("qwen3_5"), dummy=True, hf_overrides=changes)
    with pytest.raises(error, match=named):
        describe_shards(checkpoint, Options(tensor_parallel_size=3), "cpu")

"""Every family in bfloat16 on the GPU engines: at most twice as far from float32 PEFT as bfloat16 PEFT is."""

import pytest
import torch

from tests.support.conformance import ADAPTERS, MOE_ADAPTERS, Conformance
from tests.support.expert_files import write_block_fp8, write_mxfp4
from tests.support.models import ALL_FAMILIES, FAMILIES, MOE_FAMILIES, random_model, tiny_config

pytestmark = pytest.mark.gpu
_GEMMA4 = dict(head_dim=256, global_head_dim=512, hidden_size=512)
# The tiny models' heads are small, and the published sizes take other tiles.
PUBLISHED_HEADS = {
    "gemma3": dict(head_dim=256, query_pre_attn_scalar=256),
    "gemma4": dict(_GEMMA4, num_attention_heads=8, num_key_value_heads=2, hidden_size_per_layer_input=256),
    "gemma4-unified": dict(_GEMMA4, num_attention_heads=16, num_key_value_heads=8),
    "phi3": dict(hidden_size=576, num_key_value_heads=6, rope_parameters=None),
}


def _check(model, folder, engine, ranks, adapters=ADAPTERS, served=None):
    conformance = Conformance(model, folder, adapters)
    shared = torch.cuda.device_count() < ranks
    conformance.run(ranks, kill=False, served=served, engine=engine, dtype="bfloat16", share_gpus=shared)
    errors = []
    for name in (None, *adapters):
        (exact, _), (rounded, _) = (conformance.theirs(name, dtype) for dtype in (torch.float32, torch.bfloat16))
        errors.append(torch.stack([conformance.ours(name) - exact, rounded - exact]))
    ours, theirs = torch.cat(errors, 1).square().mean(1).sqrt().tolist()
    print(f"{model.name} on {ranks} {engine} ranks: root mean square error {ours:.4f}, PEFT's {theirs:.4f}")
    assert ours <= 2 * theirs


@pytest.mark.parametrize(
    ("engine", "ranks"), [("cuda", 1), ("tensorrt", 1), pytest.param("cuda", 2, marks=pytest.mark.nccl)]
)
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_at_most_twice_the_error_of_peft(ray_session, zoo, tmp_path, family, engine, ranks):
    _check(zoo.model(family), tmp_path, engine, ranks, MOE_ADAPTERS if family in MOE_FAMILIES else ADAPTERS)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.nccl)])
@pytest.mark.parametrize("write", [write_block_fp8, write_mxfp4])
def test_quantised_experts_against_peft_on_the_dequantised_weights(ray_session, tmp_path, write, ranks):
    quantised, plain = write(tmp_path)
    _check(plain, tmp_path, "cuda", ranks, MOE_ADAPTERS, quantised)


@pytest.mark.parametrize("family", PUBLISHED_HEADS)
def test_with_the_published_head_sizes(ray_session, tmp_path, family):
    model_type, settings = FAMILIES[family]
    model = random_model(tiny_config(model_type, **settings | PUBLISHED_HEADS[family], initializer_range=0.04))
    for name, weight in model.state_dict().items():
        if family.startswith("gemma4") and name.endswith("k_norm.weight"):  # it has no other scale on its scores
            weight /= len(weight) ** 0.5
    model.save_pretrained(tmp_path / f"wide-{family}")
    _check(tmp_path / f"wide-{family}", tmp_path, "cuda", 1)

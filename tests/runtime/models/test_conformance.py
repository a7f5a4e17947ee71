"""Every family in float32 on uneven CPU ranks, against transformers and PEFT."""

import pytest
import torch

from tests.support.conformance import ADAPTERS, MOE_ADAPTERS, Conformance
from tests.support.expert_files import write_one_busy_expert
from tests.support.models import ALL_FAMILIES, MOE_FAMILIES, all_logprobs, load, random_prompts
from tp_runtime.models import FAMILIES as MODEL_TYPES


def _uneven_ranks(family):
    """3 KV heads on 2 ranks, or fewer on 3, where they are replicated."""
    return 2 if ALL_FAMILIES[family][1].get("num_key_value_heads", 3) == 3 else 3


def _check(family, model, folder, ranks):
    adapters = MOE_ADAPTERS if family in MOE_FAMILIES else ADAPTERS
    conformance = Conformance(model, folder, adapters)
    conformance.run(ranks, kill=ranks == _uneven_ranks(family), engine="cpu")
    for name in (None, *adapters):
        theirs, shortfall = conformance.theirs(name)
        torch.testing.assert_close(
            conformance.ours(name), theirs, atol=1e-3, rtol=0, msg=lambda text, name=name: f"{name}: {text}"
        )
        assert shortfall.max() < 1e-3, f"{name} did not generate the most likely tokens"
        if name:
            assert (theirs - conformance.theirs(name, adapted=False)[0]).abs().max() > 0.02, f"{name} changes nothing"


@pytest.mark.parametrize(
    ("family", "ranks"), [*((family, _uneven_ranks(family)) for family in ALL_FAMILIES), ("qwen3", 1), ("llama", 4)]
)
def test_within_a_thousandth_of_peft(ray_session, zoo, tmp_path, family, ranks):
    _check(family, zoo.model(family), tmp_path, ranks)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_also_with_every_token_on_one_expert_and_the_others_idle(ray_session, tmp_path, family):
    model, busy = write_one_busy_expert(family, tmp_path), []
    theirs = load(model)
    for name, module in theirs.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: busy.append(len(inputs[1].unique())))
    all_logprobs(theirs, *random_prompts([150]))
    assert set(busy) == {1}
    _check(family, model, tmp_path, _uneven_ranks(family))


def test_every_model_type_is_tested():
    assert {model_type for model_type, _ in ALL_FAMILIES.values()} == set(MODEL_TYPES)

"""Every family in float32 on uneven CPU ranks, against transformers and PEFT."""

import pytest
import torch

from tests.support.conformance import ADAPTERS, MOE_ADAPTERS, Conformance
from tests.support.models import ALL_FAMILIES, MOE_FAMILIES
from tp_runtime.models import FAMILIES as MODEL_TYPES


def _uneven_ranks(family):
    """3 KV heads on 2 ranks, or fewer on 3, where they are replicated."""
    return 2 if ALL_FAMILIES[family][1].get("num_key_value_heads", 3) == 3 else 3


@pytest.mark.parametrize(
    ("family", "ranks"), [*((family, _uneven_ranks(family)) for family in ALL_FAMILIES), ("qwen3", 1), ("llama", 4)]
)
def test_within_a_thousandth_of_peft(ray_session, zoo, tmp_path, family, ranks):
    adapters = MOE_ADAPTERS if family in MOE_FAMILIES else ADAPTERS
    conformance = Conformance(zoo.model(family), tmp_path, adapters)
    conformance.run(ranks, kill=ranks == _uneven_ranks(family), engine="cpu")
    for name in (None, *adapters):
        theirs, shortfall = conformance.theirs(name)
        torch.testing.assert_close(
            conformance.ours(name), theirs, atol=1e-3, rtol=0, msg=lambda text, name=name: f"{name}: {text}"
        )
        assert shortfall.max() < 1e-3, f"{name} did not generate the most likely tokens"
        if name:
            assert (theirs - conformance.theirs(name, adapted=False)[0]).abs().max() > 0.02, f"{name} changes nothing"


def test_every_model_type_is_tested():
    assert {model_type for model_type, _ in ALL_FAMILIES.values()} == set(MODEL_TYPES)

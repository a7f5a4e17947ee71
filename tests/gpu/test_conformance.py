"""Every family in bfloat16 on the GPU engines: at most twice as far from float32 PEFT as bfloat16 PEFT is."""

import pytest
import torch

from tests.support.conformance import ADAPTERS, Conformance
from tests.support.models import FAMILIES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("engine", "ranks"), [("cuda", 1), ("tensorrt", 1), pytest.param("cuda", 2, marks=pytest.mark.nccl)]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_at_most_twice_the_error_of_peft(ray_session, zoo, tmp_path, family, engine, ranks):
    conformance = Conformance(zoo.model(family), tmp_path)
    shared = torch.cuda.device_count() < ranks
    conformance.run(ranks, kill=False, engine=engine, dtype="bfloat16", share_gpus=shared)
    errors = []
    for name in (None, *ADAPTERS):
        (exact, _), (rounded, _) = (conformance.theirs(name, dtype) for dtype in (torch.float32, torch.bfloat16))
        errors.append(torch.stack([conformance.ours(name) - exact, rounded - exact]))
    ours, theirs = torch.cat(errors, 1).square().mean(1).sqrt().tolist()
    print(f"{family} on {engine}, {ranks} ranks: root mean square error {ours:.4f}, PEFT's {theirs:.4f}")
    assert ours <= 2 * theirs

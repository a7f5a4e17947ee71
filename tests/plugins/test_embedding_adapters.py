import pytest
import torch

from tests.support.kernels import check, make_batch, randn
from tp_plugins.adapter_table import AdapterTable, ModuleWeights
from tp_plugins.embedding import Embedding

FIRST, IDS, WIDTH = 10, 30, 1100  # the batch's ids go up to 49


@pytest.mark.parametrize("last", [False, True])
def test_factors_gains_saved_weights_and_trained_tokens_in_one_batch(kernel_device, last):
    def rand(*shape, **options):
        return randn(*shape, device=kernel_device, **options)

    ids = 40 if last else IDS
    token_map = torch.zeros(ids, dtype=torch.int32, device=kernel_device)
    token_map[15:] = torch.arange(1, ids - 14)
    gain = 1 + rand(WIDTH, dtype=torch.float32, scale=0.3)
    table = AdapterTable(3, 3, 24, kernel_device)
    table.assign(1, {1: ModuleWeights(rand(24, ids), rand(WIDTH, 24, scale=0.2), 0.7, gain, weight=rand(ids, WIDTH))})
    table.assign(2, {1: ModuleWeights(rand(8, IDS), rand(WIDTH, 8), -0.5)})
    table.assign(3, {1: ModuleWeights(token_rows=rand(ids - 15, WIDTH), token_map=token_map)})
    batch, _ = make_batch("mixed", table)
    batch.tokens[(batch.adapter_slots % 2 == 0)] = 17  # only slots 1 and 3 have added ids
    check(Embedding(1, FIRST, last), batch, weight=rand(IDS, WIDTH), rows=batch.tokens)

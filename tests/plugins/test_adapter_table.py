import torch

from tp_plugins.adapter_table import GENERAL, AdapterTable, ModuleWeights


def test_a_shift_needs_the_general_kernels_and_trained_tokens_do_not():
    table = AdapterTable(2, 3, 16, torch.device("cpu"))
    tokens = ModuleWeights(token_rows=torch.ones(1, 8), token_map=torch.ones(4, dtype=torch.int32))
    table.assign(1, {0: tokens, 2: tokens})
    table.assign(2, {0: tokens, 1: ModuleWeights(shift=torch.ones(8)), 2: tokens})
    assert table.rank_limits == [16, 16, GENERAL]

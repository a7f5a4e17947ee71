"""Layers of several kinds lie over each other in one pool, with entries of several blocks."""

import pytest
import torch

from tests.support.kernels import adapter_table, check, model_dtype, randn
from tp_plugins.attention import PagedAttention
from tp_plugins.batch import Sequences
from tp_plugins.cache import (
    CacheTensor,
    KVCacheSpec,
    StateSpec,
    blocks_per_sequence,
    group_caches,
    make_block_tables,
)
from tp_plugins.decode_items import NUM_MEMBERS
from tp_plugins.metadata import Limits, MetadataBuilder
from tp_plugins.tensors import name_of
from tp_workers.ir.graph import Shard
from tp_workers.runner.cache_pool import CachePool

WINDOW = 200


def hybrid(device, blocks):
    """Caches 0 to 4 slide, 5 and 6 are recurrent, and 7 is full."""
    dtype = name_of(model_dtype(device))
    state = StateSpec((CacheTensor("conv", (3, 5), dtype), CacheTensor("state", (30, 64), "float32")))
    specs = [*[KVCacheSpec(1, 16, dtype, 2, WINDOW)] * 5, state, state, KVCacheSpec(1, 32, dtype, 2)]
    shard = Shard(dtype, {}, {}, (), (), {str(index): spec for index, spec in enumerate(specs)})
    (groups,) = group_caches([specs], 1024)
    assert [group.width for group in groups] == [3, 2, 1]
    pool = CachePool(shard, groups, 4 * blocks_per_sequence(groups, blocks), device)
    pool.blocks.fill_(255)  # NaN in every type
    return pool, MetadataBuilder(Limits(256, 4, blocks, cache_groups=groups), adapter_table(device))


def test_kernels_that_were_compiled_on_one_block_suit_any_pool():
    spec = KVCacheSpec(2, 16, "float16")
    shard, (groups,) = Shard("float16", {}, {}, (), (), {"a": spec, "b": spec}), group_caches([[spec, spec]], 64)
    for num_blocks in (1, 5):
        tensors = CachePool(shard, groups, num_blocks, torch.device("cpu")).tensors.values()
        assert {tensor.stride() for tensor in tensors} == {(4 * 2 * 64 * 16, 64 * 16, 16, 1)}


def test_no_two_tensors_of_a_batch_share_memory():
    pool, builder = hybrid(torch.device("cpu"), 6)
    tables = make_block_tables(builder.limits.groups, [300, 0], [1, 70], 6)
    batch = builder.build(Sequences([0] * 71, [1, 70], [300, 0], [0, 0], tables))
    places = [
        (tensor, span.block_table)
        for name, tensor in pool.tensors.items()
        for span in batch.for_cache(int(name[0])).spans()
    ]
    for number, (tensor, blocks) in enumerate(places):
        tensor[blocks] = number
    assert all((tensor[blocks] == number).all() for number, (tensor, blocks) in enumerate(places))


@pytest.mark.parametrize("padded", [False, True])
def test_kernels_find_the_blocks_that_references_do(kernel_device, padded):
    pool, builder = hybrid(kernel_device, 8)
    starts, query_lens = [400, 410, 330, 0], [1, 1, 70, 1]
    tables = make_block_tables(builder.limits.groups, starts, query_lens, 8)
    tables[1][:9] = tables[0][:9]  # a shared prefix, whose first blocks are behind the window
    tables[5] = [*tables[4], *tables[5]]  # it starts from a saved state
    sequences = Sequences([0] * 73, query_lens, starts, [0] * 4, tables)
    batch = builder.build(sequences, builder.capacity(80, prefill=True) if padded else None)
    assert batch.for_cache(0).decodes[:, NUM_MEMBERS].max() == 2
    for cache, window in ((3, WINDOW), (7, 0)):
        own, caches = batch.for_cache(cache), {role: pool.tensors[f"{cache}.{role}"] for role in ("keys", "values")}
        blocks = [block for span in own.spans() for block in span.block_table]
        for tensor in caches.values():
            tensor[blocks] = randn(len(blocks), *tensor.shape[1:], device=kernel_device)
        q = randn(len(batch.tokens), 2 * caches["keys"].shape[3], device=kernel_device)
        check(PagedAttention(window, cache=cache), batch, q=q, **caches)
        slots = [
            span.block_table[position // 64 - span.first_block] * 64 + position % 64
            for span in own.spans()
            for position in batch.positions[span.rows].tolist()
        ]
        assert own.slot_mapping[:73].tolist() == slots
    own = batch.for_cache(6)
    assert own.states[:4].tolist() == [
        [-1 if span.source is None else span.source, span.target] for span in own.spans()
    ]

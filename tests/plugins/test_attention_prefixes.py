"""Attention where keys are not read in the plain way: shared by decoding sequences, or handed to cuDNN."""

import pytest
import torch

from tests.support.kernels import adapter_table, assert_close, check, limits, randn
from tp_plugins import cache_lists, decode_items
from tp_plugins.attention import PagedAttention, prefix
from tp_plugins.batch import BLOCK_SIZE, Sequences
from tp_plugins.metadata import MetadataBuilder


def pool(blocks, kv_heads, head_dim, device):
    """As a rank's: a block holds other layers' keys and values too."""
    whole = randn(blocks, 3, kv_heads, BLOCK_SIZE, head_dim, device=device)
    return {"keys": whole[:, 2], "values": whole[:, 1]}


@pytest.mark.parametrize("several_waves", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "window"), [(8, 2, 0), (3, 1, 100), (7, 1, 0), (2, 2, 300)])
def test_sequences_that_share_a_prefix_read_it_together(kernel_device, heads, kv_heads, window, several_waves):
    system, question = [7, 3, 9], [7, 3, 9, 1, 5]
    tables = [[*system, 10], [*question, 11], [20, 21, 22], [*question, 12, 13], [*system, 14], [*question, 15]]
    tables += [[7, 16, 17], [*system, 18]]
    starts = [192, 330, 150, 400, 255, 320, 130, 200]
    builder = MetadataBuilder(limits(64, 16, 16, kv_heads, heads // kv_heads), adapter_table(kernel_device))
    if several_waves:
        builder._cache_lists[0]._wave = 8
    batch = builder.build(Sequences([0] * 8, [1] * 8, starts, [0] * 8, tables), builder.capacity(8, prefill=False))
    assert batch.decodes[:, decode_items.NUM_MEMBERS].max() == min(4, 16 // heads * kv_heads)
    for _ in range(2):  # the kernel must leave its counters as it found them
        q = randn(8, heads * 32, device=kernel_device)
        check(PagedAttention(window), batch, q=q, **pool(23, kv_heads, 32, kernel_device))


def chunks(query_lens, starts, kv_heads, device):
    sizes = [-(-(start + count) // BLOCK_SIZE) for count, start in zip(query_lens, starts, strict=True)]
    tables = [part.tolist() for part in torch.randperm(sum(sizes)).split(sizes)]
    builder = MetadataBuilder(limits(sum(query_lens), 4, max(sizes), kv_heads), adapter_table(device))
    return builder.build(Sequences([0] * sum(query_lens), query_lens, starts, [0] * len(sizes), tables)), sum(sizes)


def test_the_prefill_kernel_goes_on_from_dense_attention_over_earlier_keys(kernel_device, monkeypatch):
    for module, name, value in (
        (cache_lists, "PREFIX_TILE", 128), (cache_lists, "_MIN_TILE_ITEMS", 2), (prefix, "PREFIX_TILE", 128),
        (prefix, "MAX_KEYS", 256), (prefix, "uses_cudnn", lambda q, config: True),
        (prefix, "attend_dense", prefix.attend_dense_reference),
    ):  # fmt: skip
        monkeypatch.setattr(module, name, value)
    batch, blocks = chunks([340, 1, 215, 9], [0, 70, 300, 150], 1, kernel_device)
    tiles = [(tile.first_row, tile.num_keys, tile.causal) for tile in batch.prefix_tiles]
    assert tiles == [(256, 256, False), (0, 256, True), (341, 256, False), (437, 384, False)]
    check(
        PagedAttention(scale=0.3), batch, q=randn(565, 64, device=kernel_device), **pool(blocks, 1, 32, kernel_device)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("head_dim", "cache_dtype"), [(128, torch.bfloat16), (64, torch.float8_e4m3fn)])
def test_long_prefills_through_cudnn(head_dim, cache_dtype):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper takes cuDNN")
    device = torch.device("cuda")
    batch, blocks = chunks([4100, 1, 3900], [0, 70, 32700], 8, device)
    caches = {role: cache.to(cache_dtype) for role, cache in pool(blocks, 8, head_dim, device).items()}
    q = randn(8001, 32 * head_dim, device=device, scale=3)
    assert [tile.num_keys for tile in batch.prefix_tiles] == [4096, 32768, 34816]
    (ours,) = PagedAttention(scale=0.1).run(batch, {"q": q, **caches})
    for span in batch.sequences.spans():
        k, v = (cache.bfloat16()[span.block_table].transpose(1, 2).flatten(0, 1) for cache in caches.values())
        for row in [*range(span.rows.start, span.rows.stop, 331), span.rows.stop - 1]:
            seen = span.start + row - span.rows.start + 1
            expected = prefix.attend_dense_reference(q[row].view(1, 32, -1).float(), k[:seen], v[:seen], 0.1).out
            assert_close(ours[row], expected.flatten(), torch.bfloat16)

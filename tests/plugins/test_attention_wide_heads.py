"""Heads of 256 and 512 go through a KV block in several tiles, and the widest prefill their output in halves."""

import pytest

from tests.support.kernels import adapter_table, check, randn
from tp_plugins.attention import PagedAttention
from tp_plugins.batch import BLOCK_SIZE, Sequences
from tp_plugins.metadata import Limits, MetadataBuilder


@pytest.mark.parametrize(("heads", "head_dim", "window"), [(2, 256, 50), (2, 512, 0), (1, 320, 0)])
def test_wide_heads(kernel_device, heads, head_dim, window):
    builder = MetadataBuilder(Limits(64, 4, 4), adapter_table(kernel_device))
    batch = builder.build(Sequences([0] * 21, [1, 19, 1], [133, 70, 0], [0] * 3, [[4, 0, 2], [5, 1], [3]]))
    caches = {role: randn(6, 1, BLOCK_SIZE, head_dim, device=kernel_device) for role in ("keys", "values")}
    for cache in caches.values():  # what lies past a context's end may be anything
        cache[2, :, 6:] = cache[1, :, 25:] = cache[3, :, 1:] = float("nan")
    check(PagedAttention(window, scale=0.05), batch, q=randn(21, heads * head_dim, device=kernel_device), **caches)

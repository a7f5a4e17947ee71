"""Which steps replay a CUDA graph. tests/gpu checks what the graphs compute."""

from collections import defaultdict

import pytest
import torch

from tests.support import kernels
from tp_plugins.adapter_table import AdapterTable
from tp_plugins.batch import Sequences
from tp_plugins.cache import make_block_tables
from tp_plugins.metadata import MetadataBuilder
from tp_workers.runner.cuda_graphs import CudaGraphRunner


@pytest.mark.parametrize(
    ("chunks", "graph_tokens"),
    [
        ([(1, 30000)] * 3, 4),
        ([(1792, 30000)], 1792),  # too few queries for cuDNN
        ([(1, 30000), (2048, 4096)], 2304),
        ([(100, 30000), (2460, 0)], 2560),
        ([(1, 100), (2048, 8192)], None),
        ([(2561, 0)], None),
    ],
)
def test_a_step_takes_the_smallest_graph_unless_cudnn_gains_more(chunks, graph_tokens):
    limits = kernels.limits(8192, 8, 512, kv_heads=8)
    runner = CudaGraphRunner(None, MetadataBuilder(limits, AdapterTable(1, 1, 16, torch.device("cpu"))), limits)
    runner._graphs = graphs = defaultdict(tuple)
    counts, starts = map(list, zip(*chunks, strict=True))
    tables = make_block_tables(limits.groups, starts, counts, 512)
    runner.prepare(Sequences([0] * sum(counts), counts, starts, [0] * len(counts), tables))
    assert next((capacity.tokens for capacity, _ in graphs), None) == graph_tokens

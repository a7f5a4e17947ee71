import random

import numpy as np
import torch

from tests.support import kernels
from tp_plugins.adapter_table import AdapterTable
from tp_plugins.batch import BLOCK_SIZE, GEMM_TILE, Sequences
from tp_plugins.decode_items import FIRST_PARTIAL, MEMBER_FIELDS, MEMBERS, NUM_MEMBERS, PARTIAL, ROW, decode_items
from tp_plugins.metadata import MetadataBuilder
from tp_workers.runner.cuda_graphs import decode_capacities


def random_sequences(generator, counts, limits, adapter_slots):
    starts = [generator.choice([0, generator.randrange(limits.blocks_each * BLOCK_SIZE - count)]) for count in counts]
    blocks = [list(range(-(-(start + count) // BLOCK_SIZE))) for start, count in zip(starts, counts, strict=True)]
    used = sorted(generator.randint(0, adapter_slots) for _ in counts)
    return Sequences([0] * sum(counts), counts, starts, used, blocks)


def rows_of(items):
    return sorted(row for item in items.tolist() for row in range(item[0], item[0] + item[1]))


def test_any_sorted_batch_fits_its_graph_and_every_row_is_worked_on_once():
    generator, limits = random.Random(0), kernels.limits(2048, 40, 64, kv_heads=2, queries_per_kv_head=4)
    table = AdapterTable(12, 1, 200, torch.device("cpu"))
    table.ranks[1:] = [200] * 12
    metadata_builder = MetadataBuilder(limits, table)
    for _ in range(300):
        longest = generator.choice([1, 2, 9, 50])
        counts = [generator.randint(1, longest) for _ in range(generator.randint(1, limits.sequences))]
        tokens = sum(counts)
        if tokens == len(counts):
            capacity = next(size for size in decode_capacities(metadata_builder, limits) if size.tokens >= tokens)
        else:
            capacity = metadata_builder.capacity(tokens + generator.choice([0, 48]), prefill=True)
        batch = metadata_builder.build(random_sequences(generator, counts, limits, 12), capacity)
        assert rows_of(batch.tiles) == list(range(tokens))
        for first, count, adapter_slot, _ in batch.tiles.tolist():
            assert set(batch.adapter_slots[first : first + count].tolist()) <= {adapter_slot}
        assert rows_of(batch.shrinks[1:][batch.shrinks[1:, 3] == 0]) == [
            row for row, adapter_slot in enumerate(batch.adapter_slots.tolist()) if adapter_slot
        ]
        if not batch.decoding:
            applied, shared = batch.owners.repeat_interleave(GEMM_TILE, 0).T
            for first, count, adapter_slot, _ in batch.other_tiles.tolist():
                assert shared[first : first + count].all()
                applied[first : first + count] = adapter_slot
            assert applied[:tokens].tolist() == batch.adapter_slots[:tokens].tolist() and rows_of(batch.other_tiles)
        members = [
            item[MEMBERS + index * MEMBER_FIELDS :][:MEMBER_FIELDS]
            for item in batch.decodes.tolist()
            for index in range(item[NUM_MEMBERS])
        ]
        assert sorted(member[PARTIAL] for member in members) == list(range(len(members)))
        decoded = [member[ROW] for member in members if member[PARTIAL] == member[FIRST_PARTIAL]]
        assert sorted(decoded + rows_of(batch.prefills)) == list(range(tokens))


def test_past_one_wave_long_contexts_are_split_and_start_first():
    lengths = np.array([100, 700, 3000, 300, 900, 500, 800, 200, 600, 400])
    tables = [[100 * row + block for block in range(-(-length // BLOCK_SIZE))] for row, length in enumerate(lengths)]
    items = decode_items(np.arange(10), lengths, 50 * np.arange(10), tables, wave=8, members=4)
    assert lengths[items[:, MEMBERS + ROW]].tolist() == [3000] * 3 + [900, 800, 700, 600, 500, 400, 300, 200, 100]

"""Each kernel of `batch_invariant` matches its reference, and gives a token the same bits in any batch."""

import pytest
import torch

from tests.support.kernels import adapter_table, check, randn
from tests.support.tensor_cores import model_tensor_cores
from tp_plugins.adapter_table import GENERAL
from tp_plugins.batch import BLOCK_SIZE, Sequences, first_visible_block
from tp_plugins.cache import CacheGroup, KVCacheSpec
from tp_plugins.invariant import metadata
from tp_plugins.invariant.attention import InvariantAttention
from tp_plugins.invariant.epilogue import InvariantEpilogue
from tp_plugins.invariant.gemm import InvariantGemm
from tp_plugins.invariant.metadata import InvariantMetadataBuilder
from tp_plugins.metadata import Limits


@pytest.fixture(autouse=True)
def tensor_cores(monkeypatch):
    model_tensor_cores(monkeypatch)


def rows_batch(table, counts, adapter_slots):
    sequences = Sequences([0] * sum(counts), counts, [0] * len(counts), adapter_slots, [[] for _ in counts])
    return InvariantMetadataBuilder(Limits(4096, 4), table).build(sequences)


@pytest.mark.parametrize(("depth", "splits", "most"), [(600, 2, 150), (512, 2, 40), (40, 1, 2100)])
def test_a_gemm_splits_alike_for_any_number_of_tokens(kernel_device, depth, splits, most):
    gemm, table = InvariantGemm(partials=True), adapter_table(kernel_device)
    x, weight = randn(most, depth, device=kernel_device), randn(130, depth, device=kernel_device)
    batch = rows_batch(table, [most], [0])
    check(gemm, batch, x=x, weight=weight)
    (expected,) = gemm.run(batch, {"x": x, "weight": weight})
    assert expected.shape == (most, splits, 130)
    for tokens in (1, 17, 33, 65, 129):
        (found,) = gemm.run(batch, {"x": x[-tokens:].clone(), "weight": weight})
        assert torch.equal(found, expected[-tokens:]), tokens


def test_an_adapters_update_does_not_depend_on_its_neighbours_rank(kernel_device):
    """In float32, so that no rounding to 16 bits hides a sum in another order."""
    epilogue, table = InvariantEpilogue(0, (40,)), adapter_table(kernel_device, 1100, (40,), torch.float32)
    x, y = (randn(*shape, device=kernel_device, dtype=torch.float32) for shape in ((6, 1100), (6, 2, 40)))
    (alone,) = epilogue.run(rows_batch(table, [1], [1]), {"x": x[5:].clone(), "y": y[5:].clone()})
    for neighbour, rank_limit in ((4, 32), (5, 64), (2, GENERAL)):
        batch = rows_batch(table, [3, 3], [neighbour, 1])
        assert batch.rank_limit == rank_limit
        assert torch.equal(epilogue.run(batch, {"x": x, "y": y})[0][5:], alone), rank_limit
    check(epilogue, batch, x=x, y=y)


@pytest.mark.parametrize(("window", "group", "sinks"), [(0, 3, False), (600, 2, True)])
def test_attention_is_the_same_in_prefill_and_in_split_or_whole_decode(
    kernel_device, monkeypatch, window, group, sinks
):
    """The tokens lie on both sides of a segment's end. In float32, so that no rounding hides another order."""
    first, end, attention = 1021, 1028, InvariantAttention(window)
    blocks = torch.randperm(-(-end // BLOCK_SIZE)).tolist()
    shapes = {"keys": (len(blocks), 1, BLOCK_SIZE, 24), "values": (len(blocks), 1, BLOCK_SIZE, 24)}
    shapes |= {"q": (end, group * 24)} | ({"sinks": (group,)} if sinks else {})
    inputs = {role: randn(*shape, device=kernel_device, dtype=torch.float32) for role, shape in shapes.items()}
    limits = Limits(64, 4, len(blocks), (CacheGroup(KVCacheSpec(1, 24, "float32", group, window)),))
    builder = InvariantMetadataBuilder(limits, adapter_table(kernel_device))

    def step(*runs):
        starts, counts = [run.start for run in runs], [len(run) for run in runs]
        tables = [blocks[first_visible_block(start, window) :] for start in starts]
        batch = builder.build(Sequences([0] * sum(counts), counts, starts, [0] * len(runs), tables))
        return batch, inputs | {"q": inputs["q"][[position for run in runs for position in run]]}

    batch, tensors = step(range(first, end))
    check(attention, batch, **tensors)
    (expected,) = attention.run(batch, tensors)
    assert torch.equal(attention.run(*step(range(3), range(first + 2, end)))[0][3:], expected[2:])
    for room, split in ((metadata.MAX_PARTIALS, True), (0, False)):
        with monkeypatch.context() as patch:
            patch.setattr(metadata, "MAX_PARTIALS", room)
            batch, tensors = step(range(first, first + 1), range(end - 1, end))
        assert bool(batch.decodes[:, metadata.NUM_PARTIALS].any()) == split
        assert torch.equal(attention.run(batch, tensors)[0], expected[[0, -1]])
        assert not batch.counters.any()


def test_any_step_fits_its_capacity_and_has_each_segment_once():
    limits = Limits(512, 256, 512, (CacheGroup(KVCacheSpec(8, 128, "bfloat16", 4)),))
    builder = InvariantMetadataBuilder(limits, adapter_table(torch.device("cpu")))
    for starts in ([30000], [9000] * 16, [30000] * 60 + [5] * 3, torch.randint(32000, (256,)).tolist()):
        count = len(starts)
        sequences = Sequences([0] * count, [1] * count, starts, [0] * count, [[0] * 512] * count)
        items = builder.build(sequences, builder.capacity(count, prefill=False)).decodes.tolist()
        segments, partials = [], []
        for row, used, _, _, begin, end, partial, _, num_partials in items:
            segments += [(row, segment) for segment in range(begin, end) if used]
            partials += range(partial, partial + end - begin) if num_partials else ()
        expected = [(row, at) for row, start in enumerate(starts) for at in range(start // metadata.SEGMENT + 1)]
        assert sorted(segments) == expected
        assert sorted(partials) == list(range(len(partials))) and len(partials) <= metadata.MAX_PARTIALS

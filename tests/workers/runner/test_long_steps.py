import pytest
import torch

from tests.support.local import LocalRank
from tests.support.models import ALL_FAMILIES, random_model, tiny_config
from tp_plugins.adapter_table import ModuleWeights
from tp_plugins.attention import PagedAttention
from tp_plugins.gated_delta import GatedDeltaNet
from tp_plugins.rope import Rope
from tp_workers import backends
from tp_workers.runner.cuda_graphs import decode_capacities
from tp_workers.runner.long_steps import LongSteps, cut_after_last_cache_write


def long_steps(rank, engine):
    return LongSteps(
        rank.build.shard.graphs["body"],
        lambda graph: backends.build(engine, graph, rank.stored, rank.context),
        rank.metadata_builder,
        decode_capacities(rank.metadata_builder, rank.build.limits),
    )


@pytest.mark.parametrize(
    ("adapter_slots", "rows"), [([0, 0], [4, 13]), ([0, 1], [13, 2, 3]), ([0, 1], list(range(14)))]
)
def test_the_wanted_rows_are_those_of_the_whole_graph(kernel_device, zoo, adapter_slots, rows):
    torch.manual_seed(0)
    rank = LocalRank(zoo.model("llama"), kernel_device, dtype="float32", max_lora_rank=16, max_num_seqs=8)
    shard = rank.build.shard
    weights = {
        module: ModuleWeights(
            a=0.1 * torch.randn(8, target.shape[1], device=kernel_device),
            b=0.1 * torch.randn(target.shape[0], 8, device=kernel_device),
        )
        for module, target in enumerate(shard.targets)
        if target.kind == "linear"
    }
    rank.table.assign(1, weights)
    sequences = rank.sequences(torch.randint(300, (14,)).tolist(), [5, 9], [0, 0], adapter_slots)
    batch = rank.metadata_builder.build(sequences)
    (expected,) = rank.program("cpu")(batch, batch.tokens)
    torch.testing.assert_close(long_steps(rank, "cuda")(sequences, rows)[rows], expected[rows], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "after_cut"),
    [
        ("gemma4", {}, [PagedAttention, *[Rope, PagedAttention] * 2]),
        ("gpt_oss", {}, [PagedAttention]),
        ("qwen3_5", {}, []),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 2 + ["full_attention"]}, [PagedAttention]),
    ],
)
def test_nothing_after_the_cut_writes_to_a_cache(kernel_device, tmp_path, family, changes, after_cut):
    kind, settings = ALL_FAMILIES[family]
    random_model(tiny_config(kind, **settings | changes)).save_pretrained(tmp_path)
    rank = LocalRank(tmp_path, kernel_device, dtype="float32", max_num_seqs=8)
    _, back = cut_after_last_cache_write(rank.build.shard.graphs["body"])
    assert [
        type(node.op) for node in back.nodes if isinstance(node.op, Rope | PagedAttention | GatedDeltaNet)
    ] == after_cut

    torch.manual_seed(0)
    whole, rows = rank.program("cpu"), [2, 3, 60, 72]
    earlier = rank.metadata_builder.build(
        rank.sequences(torch.randint(300, (130,)).tolist(), [30, 100], [0, 0], [0, 0])
    )
    whole(earlier, earlier.tokens)
    sequences, before = (
        rank.sequences(torch.randint(300, (73,)).tolist(), [3, 70], [30, 100], [0, 0]),
        rank.pool.blocks.clone(),
    )
    ours = long_steps(rank, "cuda" if kernel_device.type == "cuda" else "cpu")(sequences, rows)
    rank.pool.blocks.copy_(before)
    batch = rank.metadata_builder.build(sequences)
    torch.testing.assert_close(ours[rows], whole(batch, batch.tokens)[0][rows], atol=1e-4, rtol=1e-4)

from unittest import mock

import pytest
import torch

from tests.support.local import LocalRank
from tests.support.models import ALL_FAMILIES, random_model, tiny_config
from tp_plugins.adapter_table import ModuleWeights
from tp_plugins.attention import PagedAttention
from tp_plugins.gated_delta import GatedDeltaNet
from tp_plugins.gemm import gated
from tp_plugins.gemm.gated import GatedGemm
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


def assign_adapter(rank, adapter_slot, dtype):
    generator = torch.Generator().manual_seed(adapter_slot)

    def factor(*shape):
        return (0.1 * torch.randn(shape, generator=generator)).to(rank.context.device, dtype)

    weights = {
        module: ModuleWeights(a=factor(8, target.shape[1]), b=factor(target.shape[0], 8))
        for module, target in enumerate(rank.build.shard.targets)
        if target.kind == "linear"
    }
    rank.table.assign(adapter_slot, weights)


@pytest.mark.parametrize(
    ("adapter_slots", "rows"), [([0, 0], [4, 13]), ([0, 1], [13, 2, 3]), ([0, 1], list(range(14)))]
)
def test_the_wanted_rows_are_those_of_the_whole_graph(kernel_device, zoo, adapter_slots, rows):
    torch.manual_seed(0)
    rank = LocalRank(zoo.model("llama"), kernel_device, dtype="float32", max_lora_rank=16, max_num_seqs=8)
    assign_adapter(rank, 1, torch.float32)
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


def test_a_long_step_with_the_one_kernel_gate_and_mixed_adapters_gives_the_references_rows(
    kernel_device, tmp_path, monkeypatch
):
    if kernel_device.type == "cuda" and not gated.is_hopper(kernel_device):
        pytest.skip("needs Hopper")
    monkeypatch.setattr(gated, "is_hopper", lambda device: True)
    monkeypatch.setattr(gated, "_fills_its_waves", lambda batch, out: True)
    spy = mock.create_autospec(GatedGemm._launch_one_kernel, side_effect=GatedGemm._launch_one_kernel)
    monkeypatch.setattr(GatedGemm, "_launch_one_kernel", spy)
    torch.manual_seed(0)
    config = tiny_config("llama", intermediate_size=128, num_hidden_layers=2, max_position_embeddings=512)
    random_model(config).save_pretrained(tmp_path)
    lengths, rows, results = [1, 200, 1, 320], [0, 200, 201, 521], []
    tokens = torch.randint(300, (sum(lengths),)).tolist()
    for dtype, engine in (("float32", "cpu"), ("float16", "cpu"), ("float16", "cuda")):
        rank = LocalRank(tmp_path, kernel_device, dtype=dtype, max_num_seqs=8, max_num_batched_tokens=1024)
        for adapter_slot in (1, 2):
            assign_adapter(rank, adapter_slot, getattr(torch, dtype))
        sequences = rank.sequences(tokens, lengths, [0] * 4, [0, 1, 2, 2])
        results.append(long_steps(rank, engine)(sequences, rows)[rows].float())
    exact, rounded, ours = results
    assert spy.call_count == 1
    assert (ours - exact).norm() <= 2 * (rounded - exact).norm()

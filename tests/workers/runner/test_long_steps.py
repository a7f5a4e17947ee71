import pytest
import torch

from tests.support.local import LocalRank
from tp_plugins.adapter_table import ModuleWeights
from tp_plugins.batch import Sequences
from tp_workers import backends
from tp_workers.runner.cuda_graphs import decode_capacities
from tp_workers.runner.long_steps import LongSteps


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
    sequences = Sequences(torch.randint(300, (14,)).tolist(), [5, 9], [0, 0], adapter_slots, [[0], [1]])
    batch = rank.metadata_builder.build(sequences)
    (expected,) = rank.program("cpu")(batch, batch.tokens)
    long = LongSteps(
        shard.graphs["body"],
        lambda graph: backends.build("cuda", graph, rank.stored, rank.context),
        rank.metadata_builder,
        decode_capacities(rank.metadata_builder, rank.build.limits),
    )
    torch.testing.assert_close(long(sequences, rows)[rows], expected[rows], atol=1e-4, rtol=1e-4)

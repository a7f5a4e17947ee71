import re

import pytest
import torch

from tests.support.local import LocalRank
from tp_plugins.adapter_table import ModuleWeights
from tp_workers.ir.fusion import fuse


def test_a_layer_becomes_four_gemms_each_with_one_epilogue(zoo):
    body = LocalRank(zoo.model("llama"), torch.device("cpu")).build.shard.graphs["body"]
    layer = ["Gemm", "Epilogue", "PagedAttention", *["Gemm", "Epilogue"] * 3]
    assert [type(node.op).__name__ for node in fuse(body).nodes] == ["Embedding", "RmsNorm", *layer * 2, "RmsNorm"]


def test_float16_keeps_its_norms_before_the_gemms(zoo):
    body = LocalRank(zoo.model("llama"), torch.device("cpu"), dtype="float16").build.shard.graphs["body"]
    assert [type(node.op).__name__ for node in fuse(body).nodes].count("RmsNorm") == 5


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gemma4-unified", "granite", "ministral3", "phi3", "smollm3"])
def test_what_sets_a_family_apart_adds_no_node_between_its_gemms(zoo, family):
    body = LocalRank(zoo.model(family), torch.device("cpu"), dtype="float16").build.shard.graphs["body"]
    names = " ".join(type(node.op).__name__ for node in fuse(body).nodes)
    layers = names.partition("Gemm Epilogue PagedAttention ")[2]
    assert re.fullmatch(r"(Gemm Epilogue( PagedAttention| RmsNorm)? ?)+", layers)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_fused_kernels_give_the_unfused_references_answer(kernel_device, zoo, family):
    torch.manual_seed(0)
    rank = LocalRank(zoo.model(family), kernel_device, dtype="float32", max_lora_rank=32)
    for adapter_slot, size in ((1, 8), (2, 24)):
        weights = {
            module: ModuleWeights(
                a=0.1 * torch.randn(size, target.shape[1], device=kernel_device),
                b=0.1 * torch.randn(target.shape[0], size, device=kernel_device),
                gain=torch.rand(target.shape[0], device=kernel_device) + 0.5 if adapter_slot == 2 else None,
            )
            for module, target in enumerate(rank.build.shard.targets)
            if target.kind == "linear"
        }
        rank.table.assign(adapter_slot, weights)
    for counts, starts in (([5, 70, 2], [0, 0, 0]), ([1, 1, 1], [5, 70, 2])):
        tokens = torch.randint(300, (sum(counts),)).tolist()
        batch = rank.metadata_builder.build(rank.sequences(tokens, counts, starts, [0, 1, 2]))
        fused, unfused = (rank.program(engine)(batch, batch.tokens)[0] for engine in ("cuda", "cpu"))
        torch.testing.assert_close(fused, unfused, atol=1e-4, rtol=1e-4)

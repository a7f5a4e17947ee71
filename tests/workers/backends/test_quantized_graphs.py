import pytest
import torch

from tests.support.kernels import adapter_table, assert_close, check, make_batch, model_dtype, randn
from tests.support.local import LocalRank
from tp_plugins.attention import PagedAttention
from tp_plugins.batch import BLOCK_SIZE, Sequences
from tp_plugins.dora import Dora
from tp_plugins.fp8_gemm import Fp8Gemm
from tp_plugins.lora import Lora
from tp_plugins.quantize import FP8, Quantize, to_fp8
from tp_plugins.rope import Rope
from tp_plugins.tensors import name_of
from tp_workers import backends
from tp_workers.distributed import Communicator
from tp_workers.ir.fusion import fuse
from tp_workers.ir.graph import AllReduce, Graph, Node, without_adapters
from tp_workers.weights.loaders import Context
from tp_workers.weights.sources import Files


@pytest.mark.parametrize(("quantization", "gemm"), [("fp8", "Fp8Gemm"), ("w4a8", "AdaptedQServeGemm")])
def test_each_norm_rounds_the_input_of_the_gemm_after_it(zoo, quantization, gemm):
    body = LocalRank(zoo.model("llama"), torch.device("cpu"), quantization=quantization).build.shard.graphs["body"]
    names = [type(node.op).__name__ for node in fuse(body).nodes]
    assert [names[index - 1] for index, name in enumerate(names) if name == gemm] == ["RmsNorm", "Quantize"] * 4


def test_without_adapters_the_activation_rounds_its_output_too(kernel_device, zoo):
    rank = LocalRank(zoo.model("mistral"), kernel_device, quantization="w4a8", dtype="float32")
    body = without_adapters(rank.build.shard.graphs["body"])
    assert [node.op.gated for node in fuse(body).nodes if isinstance(node.op, Quantize)] == [None, "silu"] * 2
    batch = rank.metadata_builder.build(Sequences(list(range(9)), [9], [0], [0], [[0]]))
    fused, unfused = (backends.build(engine, body, rank.stored, rank.context) for engine in ("cuda", "cpu"))
    assert (fused(batch, batch.tokens)[0] - unfused(batch, batch.tokens)[0]).abs().median() < 1e-4


class Doubling(Communicator):
    """Two ranks that hold the same."""

    def __init__(self):
        self.rows = []

    def all_reduce(self, tensor):
        self.rows.append(len(tensor))
        return tensor.mul_(2)


@pytest.mark.parametrize("engine", ["cpu", "cuda"])
def test_the_overlapped_route_gives_the_plain_routes_answer(kernel_device, engine):
    torch.manual_seed(0)
    batch, _ = make_batch("prefill", adapter_table(kernel_device, 90, (48,)), padded=True)
    x, used = randn(len(batch.tokens), 90, device=kernel_device), len(batch.sequences.tokens)
    stored = {"w": to_fp8(randn(48, 128, device=kernel_device)), "s": torch.full((1, 48), 0.1, device=kernel_device)}
    operands = {"x": "codes", "act_scales": "scales", "weight": "w", "weight_scales": "s"}
    layer = (
        Node(Quantize("fp8"), {"x": "x"}, ("codes", "scales")),
        Node(Fp8Gemm(name_of(x.dtype), 90), operands, ("base",)),
        Node(Lora(0, (48,)), {"x": "x", "y": "base"}, ("sum",)),
        Node(Dora(0, (48,)), {"y": "sum"}, ("part",)),
    )
    results = []
    for overlapped, chunks in ((False, [534]), (True, [144, 144, 144, 102])):
        graph = Graph(("x",), (*layer, Node(AllReduce((0, 1), overlapped), {"x": "part"}, ("y",))), ("y",))
        context = Context(kernel_device, Files(), {(0, 1): Doubling()})
        results += backends.build(engine, graph, stored, context)(batch, x)
        assert context.communicators[0, 1].rows == chunks
    assert_close(results[1][:used], results[0][:used], x.dtype)


@pytest.mark.parametrize("shape", ["decode", "mixed"])
def test_the_kernels_write_and_read_an_fp8_cache(kernel_device, shape):
    torch.manual_seed(0)
    rope, dtype = Rope(2, 1, 64), model_dtype(kernel_device)
    batch, blocks = make_batch(shape, adapter_table(kernel_device), padded=True)
    caches = {role: randn(blocks, 1, BLOCK_SIZE, 64, device=kernel_device).to(FP8) for role in ("keys", "values")}
    check(PagedAttention(), batch, q=randn(len(batch.tokens), 128, device=kernel_device), **caches)

    y = randn(len(batch.tokens), 256, device=kernel_device).to(FP8).to(dtype)
    y[0] *= 1024
    unturned = torch.cat([torch.ones(1024, 32), torch.zeros(1024, 32)], 1).to(kernel_device)
    expected = {role: cache.clone() for role, cache in caches.items()}
    rope.reference(batch, {"y": y, "angles": unturned, **expected})
    rope.run(batch, {"y": y, "angles": unturned, **caches})
    for role, cache in caches.items():
        assert cache.float().abs().max() == 448
        torch.testing.assert_close(cache.float(), expected[role].float(), rtol=0, atol=0)

"""The TensorRT engine on one rank in this process. Without a GPU, plans are built and a stand-in runs them."""

import dataclasses

import msgspec
import pytest
import torch

from tests.support.kernels import adapter_table, assert_close, make_batch, randn
from tests.support.local import LocalRank
from tests.support.models import ALL_FAMILIES
from tp_plugins.activation import ActAndMul
from tp_plugins.adapter_table import ModuleWeights
from tp_plugins.batch import Sequences
from tp_plugins.contract import Plugin
from tp_plugins.gemm import Gemm
from tp_plugins.launcher import Launcher
from tp_plugins.lora import Lora
from tp_workers.backends import cpu, tensorrt
from tp_workers.backends.tensorrt import execution, lowering
from tp_workers.backends.tensorrt.ahead import needed_plans
from tp_workers.backends.tensorrt.device import Branch
from tp_workers.backends.tensorrt.library import PLUGIN_LAYERS
from tp_workers.ir.graph import Graph, Node
from tp_workers.weights.loaders import Context

PREFILL = Sequences(list(range(21)), [5, 14, 2], [0, 0, 0], [0, 1, 2], [[3], [1], [2]])
DECODE = Sequences([7, 8, 9], [1, 1, 1], [5, 14, 2], [0, 1, 2], [[3], [1], [2]])


def adapted_rank(model, device, dtype="float32", **options):
    torch.manual_seed(0)
    rank = LocalRank(model, device, dtype=dtype, max_lora_rank=16, max_num_batched_tokens=256, **options)
    for adapter_slot in (1, 2):
        assign_random_adapter(rank, adapter_slot, device, getattr(torch, dtype))
    return rank


def assign_random_adapter(rank, adapter_slot, device, dtype):
    weights = {}
    for module, target in enumerate(rank.build.shard.targets):
        if target.kind in ("linear", "experts"):
            experts = [target.experts] if target.experts else []
            weights[module] = ModuleWeights(
                a=0.1 * torch.randn(*experts, 8, target.shape[1], device=device, dtype=dtype),
                b=0.1 * torch.randn(*experts, len(target.rows), 8, device=device, dtype=dtype),
                gain=torch.rand(*experts, len(target.rows), device=device) + 0.5 if adapter_slot == 2 else None,
            )
    rank.table.assign(adapter_slot, weights)


def logits(programs, batch):
    return programs[1](batch, *programs[0](batch, batch.tokens))[0]


def programs_of(rank, engine):
    return rank.program(engine), rank.program(engine, "adapted_head")


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_every_family_gives_the_references_answer_with_the_plans_that_build_foresees(kernel_device, plans, zoo, family):
    rank = adapted_rank(zoo.model(family), kernel_device)
    ours, theirs = programs_of(rank, "tensorrt"), programs_of(rank, "cpu")
    for step in (PREFILL, DECODE):
        sequences = rank.sequences(step.tokens, step.query_lens, step.num_computed_tokens, step.adapter_slots)
        batch = rank.metadata_builder.build(sequences)
        torch.testing.assert_close(logits(ours, batch), logits(theirs, batch), atol=2e-4, rtol=1e-4)
    assert set(plans._loaded) <= set(needed_plans(rank.build))


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["fp8", "w4a8", "w4a8-g128", "w4a16"])
def test_quantised_gemms_run_as_plugins(plans, zoo, quantization):
    rank = adapted_rank(zoo.model("llama"), torch.device("cuda"), "bfloat16", quantization=quantization)
    for sequences in (PREFILL, DECODE):
        batch = rank.metadata_builder.build(sequences)
        ours, theirs = (logits(programs_of(rank, engine), batch).float() for engine in ("tensorrt", "cuda"))
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.gpu
def test_tensorrt_executes_the_gemms_in_a_graph_that_outlives_a_change_of_adapter(plans, zoo, monkeypatch):
    device = torch.device("cuda", 0)
    rank = adapted_rank(zoo.model("llama"), device)
    monkeypatch.setattr(Gemm, "launch", lambda *arguments: pytest.fail("a GEMM ran outside TensorRT"))
    body, reference = rank.program("tensorrt"), rank.program("cpu")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        reference(prefill := rank.metadata_builder.build(PREFILL), prefill.tokens)
        capacity = rank.metadata_builder.capacity(4, prefill=False)
        batch = rank.metadata_builder.build(DECODE, capacity)
        body(dataclasses.replace(batch, launcher=dataclasses.replace(batch.launcher, compile_only=True)), batch.tokens)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            body(batch, batch.tokens)
        assert not {"aten::mm", "aten::matmul", "aten::addmm"} & {event.name for event in profile.events()}
        graph, loaded = torch.cuda.CUDAGraph(), set(plans._loaded)
        graph.capture_begin(capture_error_mode="thread_local")
        (hidden,) = body(batch, batch.tokens)
        graph.capture_end()
        for _ in range(2):
            assign_random_adapter(rank, 2, device, torch.float32)
            for name in ("model.layers.0.self_attn.o_proj.weight:weight", "model.layers.1.mlp.gate_proj.weight:weight"):
                rank.stored[name] *= -1.5  # the plans read the rank's one copy
            graph.replay()
            torch.testing.assert_close(hidden[:3], reference(batch, batch.tokens)[0][:3], atol=2e-4, rtol=1e-4)
        assert set(plans._loaded) == loaded


@pytest.mark.gpu
@pytest.mark.skipif(not PLUGIN_LAYERS, reason="this TensorRT has no plugin layers")
def test_with_plugin_layers_a_rank_is_one_plan(plans, zoo):
    rank = adapted_rank(zoo.model("qwen3"), torch.device("cuda"))
    ours, theirs = rank.program("tensorrt"), rank.program("cpu")
    for sequences in (PREFILL, DECODE):
        batch = rank.metadata_builder.build(sequences)
        torch.testing.assert_close(ours(batch, batch.tokens), theirs(batch, batch.tokens), atol=2e-4, rtol=1e-4)
    assert len(plans._loaded) == 1


def test_only_the_shrink_runs_before_a_split_gemm_has_ended(kernel_device, plans, monkeypatch):
    events, table = [], adapter_table(kernel_device, 2048, (40,))
    batch, _ = make_batch("decode", table)

    class Recording(Launcher):
        def __call__(self, kernel, *arguments, **constants):
            events.append((kernel.fn.__module__.split(".")[1], self.pdl))
            Launcher()(kernel, *arguments, **constants)

    order = Branch._order
    monkeypatch.setattr(Branch, "_order", lambda *given: events.append("wait") or order(*given))
    monkeypatch.setattr(tensorrt, "launch", Plugin.start)
    inputs = {"x": randn(5, 2048, device=kernel_device), "weight": randn(40, 2048, device=kernel_device, scale=0.02)}
    nodes = Node(Gemm(), {"x": "x", "weight": "weight"}, ("y",)), Node(Lora(0, (40,)), {"x": "x", "y": "y"}, ("z",))
    arguments = Graph(("x",), nodes, ("z",)), {"weight": inputs["weight"]}, Context(kernel_device, None, {})
    (ours,) = tensorrt.build(*arguments)(dataclasses.replace(batch, launcher=Recording(pdl=True)), inputs["x"])
    assert_close(ours, cpu.build(*arguments)(batch, inputs["x"])[0], ours.dtype)
    if not PLUGIN_LAYERS:
        assert events == ["wait", ("lora", False), "wait", ("epilogue", True)]
        assert [port.shape for plan in plans._loaded.values() for port in plan.ports.values()] == [(-1, 4, 40)]


def test_plans_are_cached_and_stale_or_damaged_ones_are_rebuilt(kernel_device, plans, zoo, tmp_path, monkeypatch):
    rank, built = LocalRank(zoo.model("llama"), kernel_device, dtype="float32"), []
    batch, hidden = rank.metadata_builder.build(DECODE), torch.randn(3, 96, device=kernel_device)
    monkeypatch.setattr(execution, "build_plan", lambda *given: built.append(given) or lowering.build_plan(*given))

    def builds_of_a_fresh_start():
        plans._loaded.clear()
        built.clear()
        (result,) = rank.program("tensorrt", "head")(batch, hidden)
        torch.testing.assert_close(result, hidden @ rank.stored["lm_head.weight:weight"].T, atol=1e-4, rtol=1e-4)
        return len(built)

    assert [builds_of_a_fresh_start() for _ in range(2)] == [1, 0]
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert [builds_of_a_fresh_start() for _ in range(2)] == [1, 0]
    newer = msgspec.structs.replace(lowering.toolchain(), library="a later release")
    monkeypatch.setattr(lowering, "toolchain", lambda: newer)
    assert builds_of_a_fresh_start() == 1


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_an_unfused_activation_is_a_layer_of_a_plan(kernel_device, plans, activation):
    batch, _ = make_batch("decode", adapter_table(kernel_device))
    graph = Graph(("y",), (Node(ActAndMul(activation), {"y": "y"}, ("z",)),), ("z",))
    y = randn(5, 96, device=kernel_device, dtype=torch.float32, scale=2)
    ours, theirs = (engine.build(graph, {}, Context(kernel_device, None, {}))(batch, y) for engine in (tensorrt, cpu))
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)
    assert len(plans._loaded) == 1

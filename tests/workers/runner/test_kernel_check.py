import dataclasses
import gc
import logging
import re
from pathlib import Path

import pytest
import torch

from tests.support.kernels import model_dtype
from tests.support.models import ALL_FAMILIES
from tp_plugins.attention import PagedAttention
from tp_plugins.contract import Plugin
from tp_plugins.embedding import Embedding
from tp_plugins.epilogue import Epilogue
from tp_plugins.errors import ConfigError
from tp_plugins.fp8_gemm import Fp8Gemm
from tp_plugins.gemm import Gemm
from tp_plugins.greedy import ArgmaxReduce, PartialArgmax
from tp_plugins.launcher import Launcher
from tp_plugins.moe import FusedMoe
from tp_plugins.norm import RmsNorm
from tp_plugins.quantize import FP8, Quantize
from tp_plugins.rope import Rope
from tp_plugins.sampling import TopKTopPSample
from tp_plugins.tensors import name_of
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import make_executor_config
from tp_runtime.options import Options
from tp_workers.backends.eager import EagerProgram
from tp_workers.distributed import Communicator
from tp_workers.ir.fusion import fuse, join_gated_gemms
from tp_workers.runner.cuda_graphs import CudaGraphRunner, dummy_batch
from tp_workers.runner.kernel_check import TOLERANCE, _name, relative_error
from tp_workers.runner.model_runner import ModelRunner
from tp_workers.weights.loaders import Context
from tp_workers.weights.sources import Files

CPU = torch.device("cpu")
LLAMA_8B = Path(__file__).parents[3] / "benchmarks/shapes/8b"


def model_runner(model, device, **options):
    checkpoint = Checkpoint.open(model, dummy=options.get("load_format") == "dummy")
    options = Options.parse({"dtype": name_of(model_dtype(device))} | options)
    (config,) = make_executor_config(checkpoint, options, "cuda").ranks
    return ModelRunner(config, 0, Context(device, Files(), {(0,): Communicator()}), lambda loaded: None)


def check(runner):
    """At the sizes that a GPU rank would capture."""
    return runner.check_kernels(CudaGraphRunner(None, runner._metadata_builder, runner._config.limits).capacities)


@pytest.fixture
def references_as_kernels(monkeypatch):
    """For tests of the check itself, which the interpreter would only slow down."""
    monkeypatch.setattr(Plugin, "start", lambda plugin, batch, inputs: (*plugin.reference(batch, inputs), None))


def test_right_kernels_pass_and_nothing_is_left_behind(kernel_device, zoo):
    runner = model_runner(zoo.model("qwen3"), kernel_device, max_num_seqs=2, max_num_batched_tokens=4, max_loras=1)
    stored = dict(runner._stored)
    comparisons = runner.check_kernels([runner._metadata_builder.capacity(4, prefill=True)])
    assert {found.plugin.partition("(")[0] for found in comparisons} == {
        "Embedding", "RmsNorm", "Gemm", "Epilogue", "Rope", "GatedGemm", "PagedAttention", "PartialArgmax",
        "ArgmaxReduce", "TopKTopPSample",
    }  # fmt: skip
    assert max(comparisons).error < TOLERANCE / 5
    assert all(runner._stored[name] is tensor for name, tensor in stored.items())
    table = runner.adapters.table
    assert not (table.entries.any() or max(table.rank_limits) > 16 or table.heads)


def test_a_kernel_that_drops_the_lora_is_refused_by_name(kernel_device, zoo, monkeypatch):
    start, expand = Plugin.start, Epilogue.expand

    def only_the_heads_epilogue(plugin, batch, inputs):
        if isinstance(plugin, Epilogue) and plugin.widths == (301,):
            return start(plugin, batch, inputs)
        return *plugin.reference(batch, inputs), None

    monkeypatch.setattr(Plugin, "start", only_the_heads_epilogue)
    monkeypatch.setattr(Epilogue, "expand", lambda self, batch, shrunk, *rest: expand(self, batch, shrunk * 0, *rest))
    with pytest.raises(ConfigError, match=r"on .*Triton .*: Epilogue\(widths=\(301,\)[^;]* off by \d+\.\d%[^;]*Try"):
        check(model_runner(zoo.model("llama"), kernel_device))


def test_experts_that_drop_their_adapters_are_refused_by_name(zoo, monkeypatch):
    def start(plugin, batch, inputs):
        unadapted = dataclasses.replace(batch, adapter_slots=0 * batch.adapter_slots)
        return *plugin.reference(unadapted if isinstance(plugin, FusedMoe) else batch, inputs), None

    monkeypatch.setattr(Plugin, "start", start)
    with pytest.raises(ConfigError, match=r": FusedMoe\([^;]* off by [^;]*Try"):
        check(model_runner(zoo.model("mixtral"), CPU, max_num_batched_tokens=8))


def reversed_columns(batch, inputs, result):
    return result.float().flip(-1).to(result.dtype)


def bfloat16_bits_past_256_tokens(batch, inputs, result):
    return result.bfloat16().view(torch.float16) if len(result) > 256 else result


def one_row_of_nan_in_prefill(batch, inputs, result):
    return result.index_fill(0, torch.tensor(0), torch.nan) if len(batch.prefills) else result


def wrong_with_general_adapters(batch, inputs, result):
    return result * 1.2 if batch.general else result


def cache_left_unwritten(batch, inputs, result):
    inputs["values"].zero_()
    return result


def next_id(batch, inputs, result):
    return result + (torch.tensor([0, 1, 0]) if result.is_floating_point() else 1)


@pytest.mark.parametrize(
    ("kind", "fault", "quantization"),
    [
        (Gemm, reversed_columns, None),
        (Fp8Gemm, bfloat16_bits_past_256_tokens, "fp8"),
        (Quantize, reversed_columns, "w4a8"),
        (Epilogue, wrong_with_general_adapters, None),
        (Rope, cache_left_unwritten, None),
        (PagedAttention, one_row_of_nan_in_prefill, None),
        (RmsNorm, reversed_columns, None),
        (Embedding, reversed_columns, None),
        (PartialArgmax, next_id, None),
        (ArgmaxReduce, next_id, None),
        (TopKTopPSample, next_id, None),
    ],
)
def test_each_fault_is_blamed_on_its_plugin_alone(zoo, monkeypatch, kind, fault, quantization):
    def start(plugin, batch, inputs):
        first, *rest = plugin.reference(batch, inputs)
        return fault(batch, inputs, first) if isinstance(plugin, kind) else first, *rest, None

    monkeypatch.setattr(Plugin, "start", start)
    runner = model_runner(zoo.model("llama"), CPU, quantization=quantization, max_num_batched_tokens=320)
    with pytest.raises(ConfigError) as refusal:
        check(runner)
    named = str(refusal.value).partition(": ")[2].split("; ")
    assert {name.partition("(")[0] for name in named} == {kind.__name__}
    assert not runner.adapters.table.entries.any()


@pytest.mark.parametrize(
    "options",
    [
        dict(max_num_seqs=1, max_num_batched_tokens=1, max_model_len=2, max_loras=1, max_lora_rank=1),
        dict(max_num_seqs=3, max_num_batched_tokens=7, max_model_len=70, quantization="w4a8-g128"),
        dict(max_num_batched_tokens=600, quantization="fp8", fp8_route="overlapped", kv_cache_dtype="fp8"),
    ],
)
def test_its_batches_fit_any_limits(zoo, references_as_kernels, options):
    assert max(check(model_runner(zoo.model("qwen2"), CPU, **options))).error < TOLERANCE / 5


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_it_reaches_every_kind_of_layer(zoo, references_as_kernels, family):
    runner = model_runner(zoo.model(family), CPU, max_num_seqs=2, max_num_batched_tokens=4, max_lora_rank=16)
    comparisons = runner.check_kernels([runner._metadata_builder.capacity(4, prefill=True)])
    assert max(comparisons).error < TOLERANCE / 5
    checked = {found.plugin for found in comparisons}
    graphs = map(runner._config.shard.graphs.get, ("body", "adapted_head"))
    assert {_name(node.op) for graph in graphs for node in join_gated_gemms(fuse(graph)).nodes} <= checked
    assert not re.search("module=|cache=|column=", "".join(checked))


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "qwen3_5_moe", "smollm3"])
def test_compiling_skips_repeated_layers_and_no_kernel(zoo, monkeypatch, family):
    def compile_only(launcher, kernel, grid, *arguments, **constants):
        asked.append(str((kernel.fn.__name__, constants, [one for one in arguments if isinstance(one, tuple)])))

    monkeypatch.setattr(Launcher, "__call__", compile_only)
    runner = model_runner(zoo.model(family), CPU, max_num_seqs=2, max_num_batched_tokens=16)
    batch = dummy_batch(runner._metadata_builder, runner._metadata_builder.capacity(16, prefill=True))
    batch, asked = dataclasses.replace(batch, launcher=Launcher(compile_only=True)), []
    runner._body(batch, batch.tokens)
    skipping, asked = asked, []
    EagerProgram.__call__(runner._body, batch, batch.tokens)
    assert set(skipping) == set(asked) and len(skipping) < len(asked)


def test_rounding_is_forgiven_where_an_outlier_rules_the_row():
    codes = torch.tensor([[256.0, 1, 1]])
    assert relative_error(torch.tensor([[288.0, 1, 1]]).to(FP8), codes.to(FP8)) == 0
    assert relative_error(torch.tensor([[320.0, 1, 1]]).to(FP8), codes.to(FP8)) > TOLERANCE
    assert relative_error(torch.ones(1, 4096, dtype=torch.int8), torch.zeros(1, 4096, dtype=torch.int8)) == 0
    assert relative_error(torch.zeros(2, 8), torch.zeros(2, 8)) == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, dict(quantization="fp8", dtype="float16", kv_cache_dtype="fp8"), dict(quantization="w4a8")],
    ids=["bf16", "fp8", "w4a8"],
)
def test_an_8b_rank_passes_as_it_starts(options, caplog):
    """With `-s`, this prints the check's duration and its worst error."""
    runner = model_runner(LLAMA_8B, torch.device("cuda", 0), load_format="dummy", **options)
    with caplog.at_level(logging.DEBUG, "tp_runtime"):
        assert runner.profile_num_blocks(pytest.fail).num_blocks > 0
    print(*caplog.messages)
    gc.collect()
    allocated = torch.cuda.memory_allocated()
    assert max(check(runner)).error < TOLERANCE / 2
    gc.collect()
    assert torch.cuda.memory_allocated() <= allocated

"""What `all_reduce="peer"` and `bench --collectives` refuse, and what the latter advises."""

import pytest
import torch
from typer.testing import CliRunner

from tp_runtime import LLM, ConfigError
from tp_runtime.benchmarking.collectives import recommend
from tp_runtime.cli import app
from tp_workers.protocol.collective_messages import CollectivesCompared, SizeCompared

without_gpus = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


def compared(*peer_us, error=0.003, same=True, shares_gpus=False):
    sizes = [SizeCompared(4**index, 20.0, time, error, same) for index, time in enumerate(peer_us)]
    return CollectivesCompared(sizes, 73, shares_gpus)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(engine="cpu"), "cannot be combined with engine='cpu'"),
        (dict(quantization="fp8", fp8_route="overlapped"), "cannot be combined with fp8_route='overlapped'"),
        pytest.param({}, "needs GPUs", marks=without_gpus),
    ],
)
def test_peer_memory_is_refused_before_the_ranks_start(ray_session, zoo, options, message):
    with pytest.raises(ConfigError, match=f"all_reduce='peer' {message}"):
        LLM(zoo.model("llama"), 2, all_reduce="peer", **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "tensor_parallel_size of 2 or more"),
        ("-tp 17", "tensor_parallel_size above 16"),
        ("-tp 2 --workload chat", "runs no requests"),
        ("-tp 2 --engine cpu benchmarks/shapes/70b", "engine='cpu'"),
    ],
)
def test_the_bench_refuses(arguments, message, monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    with pytest.raises(ConfigError, match=message):
        CliRunner().invoke(app, ["bench", "--collectives", *arguments.split()], catch_exceptions=False)


@pytest.mark.parametrize(
    ("found", "advice"),
    [
        (compared(9, 12, 20.5), "Choose --all-reduce peer: it is faster for steps of 1 or 4 tokens"),
        (compared(19.5, 25), "Choose --all-reduce nccl"),
        (compared(9, 12, 15, 30), "peer if most of your steps have 1, 4 or 16 tokens, and nccl if they have 64."),
        (compared(9, 12, shares_gpus=True), "the times mean nothing. Keep --all-reduce nccl"),
    ],
)
def test_the_advice_follows_the_times(found, advice):
    assert advice in recommend(found, "bfloat16")


@pytest.mark.parametrize("found", [compared(9, error=0.05), compared(9, error=torch.nan), compared(9, same=False)])
def test_results_that_differ_are_an_error_however_fast(found):
    with pytest.raises(ConfigError, match=r"differs .*use all_reduce='nccl'"):
        recommend(found, "bfloat16")

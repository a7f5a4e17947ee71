"""A GPU rank under `batch_invariant`: its whole graph, its check at start, and its sampler."""

import pytest
import torch

from tests.support.kernels import model_dtype
from tests.support.tensor_cores import model_tensor_cores
from tp_plugins.errors import ConfigError
from tp_plugins.tensors import name_of
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import make_executor_config
from tp_runtime.options import Options
from tp_workers.distributed import Communicator
from tp_workers.protocol.sampling_messages import SamplingMetadata
from tp_workers.runner.invariant import InvariantGpuRunner, check
from tp_workers.runner.lm_head import Logits
from tp_workers.weights.loaders import Context
from tp_workers.weights.sources import Files

CPU = torch.device("cpu")
SMALL = dict(
    num_hidden_layers=1, layer_types=["full_attention"], hidden_size=32, intermediate_size=32, num_attention_heads=2,
    num_key_value_heads=1, head_dim=16, vocab_size=64, eos_token_id=0,
)  # fmt: skip


def model_runner(model, device, **options):
    options = dict(dtype=name_of(model_dtype(device)), batch_invariant=True, max_lora_rank=16, max_loras=1) | options
    checkpoint = Checkpoint.open(model, dummy=True, hf_overrides=SMALL)
    (config,) = make_executor_config(checkpoint, Options(**options), "cuda").ranks
    return InvariantGpuRunner(config, 0, Context(device, Files(), {(0,): Communicator()}), lambda loaded: None)


@pytest.fixture
def short_check(monkeypatch):
    """The interpreter is slow. tests/plugins/test_invariant_kernels.py has the long contexts and the large batches."""
    monkeypatch.setattr(check, "_LENGTH", 3)
    monkeypatch.setattr(check, "MAX_LOGITS_ROWS", 2)


def verify(runner):
    builder = runner._metadata_builder
    runner.check_invariance([builder.capacity(17, prefill=True), builder.capacity(1, prefill=False)])


def test_a_model_passes_the_check_and_nothing_is_left_behind(kernel_device, zoo, monkeypatch, short_check):
    model_tensor_cores(monkeypatch)
    runner = model_runner(zoo.model("qwen3"), kernel_device)
    stored = dict(runner._stored)
    verify(runner)
    assert all(runner._stored[name] is tensor for name, tensor in stored.items())
    assert not runner.adapters.table.entries.any()


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter's tensor cores can be replaced")
def test_a_card_whose_sums_depend_on_the_tile_is_refused(zoo, monkeypatch, short_check):
    model_tensor_cores(monkeypatch, step=lambda a, b: b.shape[1])
    runner = model_runner(zoo.model("qwen3"), CPU, dtype="float32")
    runner.adapters.table.possible_rank_limits = [16]
    with pytest.raises(ConfigError, match=r"batch_invariant=True does not hold .*InvariantGemm in a decode step of 1 "):
        verify(runner)


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_a_rows_logprobs_are_right_and_the_same_beside_other_rows(kernel_device, zoo, mode):
    """Rounded logits have many ties, and an odd width gives each row another alignment."""
    sampler = model_runner(zoo.model("qwen3"), kernel_device, logprobs_mode=mode)._sampler
    logits = (4 * torch.randn(4, 63, generator=torch.Generator().manual_seed(0))).round().to(kernel_device)
    metadata = [
        SamplingMetadata(temperature=0.7, noise=0.6),
        SamplingMetadata(num_top_logprobs=20),
        SamplingMetadata(temperature=1.5, top_p=0.9, noise=0.3, num_top_logprobs=5),
        SamplingMetadata(forced_token_id=7),
    ]

    def sample(rows):
        chunk = Logits(0, logits[rows], [63], [])
        out = sampler([chunk], {place: metadata[row] for place, row in enumerate(rows)}).read()
        tops = [list(out.top_logprobs.get(place, {}).items()) for place in range(len(rows))]
        return list(zip(out.sampled_token_ids, out.logprobs, tops, strict=True))

    found = sample([0, 1, 2, 3])
    assert found == [sample([row])[0] for row in range(4)]
    expected = logits.double().cpu()
    if mode == "processed_logprobs":
        expected[0] /= 0.7
        ordered, order = (expected[2] / 1.5).sort(descending=True, stable=True)
        shares = ordered.softmax(0)
        expected[2, order] = ordered.masked_fill(shares.cumsum(0) - shares >= 0.9, -torch.inf)
    for (token, logprob, top), row in zip(found, expected.log_softmax(1), strict=True):
        assert logprob == pytest.approx(row[token].item(), abs=1e-5)
        assert [token for token, _ in top] == row.argsort(descending=True, stable=True)[: len(top)].tolist()

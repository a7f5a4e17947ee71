import dataclasses
import functools

import pytest
import torch

from tests.support.kernels import SHAPES, USUAL_SHAPES, adapter_table, assert_close, check, make_batch, randn, widened
from tp_plugins.activation import ActAndMul
from tp_plugins.adapter_table import ModuleWeights
from tp_plugins.attention import PagedAttention
from tp_plugins.batch import BLOCK_SIZE
from tp_plugins.bias import Bias
from tp_plugins.dora import Dora
from tp_plugins.embedding import Embedding
from tp_plugins.epilogue import Epilogue
from tp_plugins.gemm import Gemm
from tp_plugins.greedy import ArgmaxReduce, PartialArgmax
from tp_plugins.lora import Lora
from tp_plugins.norm import RmsNorm
from tp_plugins.norm.deferred import DeferredRmsNorm
from tp_plugins.rope import Rope

every_shape = pytest.mark.parametrize("shape", SHAPES)
every_mix_of_adapters = pytest.mark.parametrize("shape", SHAPES | USUAL_SHAPES)


@pytest.fixture
def rand(kernel_device):
    return functools.partial(randn, device=kernel_device)


@every_shape
@pytest.mark.parametrize(("width", "depth"), [(70, 90), (200, 2100), (128, 2048)])
def test_gemm(kernel_device, rand, shape, width, depth):
    batch, _ = make_batch(shape, adapter_table(kernel_device))
    check(Gemm(partials=True), batch, x=rand(len(batch.tokens), depth), weight=rand(width, depth))
    assert not batch.flags.any()


@every_mix_of_adapters
def test_lora_dora_and_bias_alone(kernel_device, rand, shape):
    widths = (70, 33)
    batch, _ = make_batch(shape, adapter_table(kernel_device, 90, widths), padded=True)
    x, y = rand(len(batch.tokens), 90), rand(len(batch.tokens), sum(widths))
    check(Lora(0, widths), batch, x=x, y=y)
    check(Dora(0, widths), batch, y=y)
    check(Bias(), batch, y=y, bias=rand(sum(widths)))


@every_mix_of_adapters
@pytest.mark.parametrize(("tail", "widths"), [(None, (150,)), (ActAndMul(), (85, 85))])
def test_epilogue(kernel_device, rand, shape, tail, widths):
    batch, _ = make_batch(shape, adapter_table(kernel_device, 2100, widths), padded=True)
    tokens = len(batch.tokens)
    partials = rand(tokens, 3, sum(widths), dtype=torch.float32, scale=0.3)
    x, bias = rand(tokens, 2100, scale=0.3), rand(sum(widths), scale=0.3)
    check(Epilogue(0, widths, tail=tail), batch, x=x, y=partials, bias=bias)


@every_mix_of_adapters
@pytest.mark.parametrize(("head_dim", "norms"), [(128, False), (24, True)])
def test_rope_alone_and_as_a_tail(kernel_device, rand, shape, head_dim, norms):
    rope = Rope(2, 1, head_dim, norm_module=3, eps=1e-6)
    table = adapter_table(kernel_device, 90, rope.widths)
    table.assign(1, {0: table.get(1, 0), 4: ModuleWeights(weight=rand(head_dim))})
    batch, blocks = make_batch(shape, table, padded=True)
    turns = rand(1024, head_dim // 2, dtype=torch.float32, scale=3)
    inputs = {role: rand(blocks, 1, BLOCK_SIZE, head_dim) for role in ("keys", "values")}
    inputs |= {"y": rand(len(batch.tokens), sum(rope.widths)), "angles": torch.cat([turns.cos(), turns.sin()], 1)}
    inputs |= {role: rand(head_dim) for role in ("q_norm", "k_norm") if norms}
    check(rope, batch, ("keys", "values"), **inputs)
    check(Epilogue(0, rope.widths, tail=rope), batch, ("keys", "values"), x=rand(len(batch.tokens), 90), **inputs)


@every_shape
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "window"), [(4, 2, 128, 0), (3, 1, 24, 0), (2, 1, 64, 100)])
def test_attention(kernel_device, rand, shape, heads, kv_heads, head_dim, window):
    batch, blocks = make_batch(shape, adapter_table(kernel_device), kv_heads, padded=True)
    caches = {role: rand(blocks, kv_heads, BLOCK_SIZE, head_dim) for role in ("keys", "values")}
    for span in batch.sequences.spans():  # what lies past a context's end may be anything
        written = (span.start + span.rows.stop - span.rows.start - 1) % BLOCK_SIZE + 1
        for cache in caches.values():
            cache[span.block_table[-1], :, written:] = float("nan")
    for _ in range(2):  # the kernel must leave its counters as it found them
        check(PagedAttention(window), batch, q=rand(len(batch.tokens), heads * head_dim), **caches)


@pytest.mark.parametrize("extras", [(), ("residual",), ("residual", "bias")])
def test_norm(kernel_device, rand, extras):
    table = adapter_table(kernel_device)
    table.assign(1, {2: ModuleWeights(weight=rand(577))})
    batch, _ = make_batch("mixed", table)
    inputs = {"residual": rand(len(batch.tokens), 577), "bias": rand(577)}
    x = rand(len(batch.tokens), 577)
    check(RmsNorm(2, 1e-5), batch, x=x, weight=rand(577), **{role: inputs[role] for role in extras})


@pytest.mark.parametrize("shape", ["decode", "usual-mixed", "prefill"])
@pytest.mark.parametrize("splits", [(), (3,)])
def test_an_epilogue_finishes_one_deferred_norm_and_begins_the_next(kernel_device, rand, shape, splits):
    table = adapter_table(kernel_device, 90, (330,))
    table.assign(1, {0: table.get(1, 0), 2: ModuleWeights(weight=rand(330))})
    batch, _ = make_batch(shape, table, padded=True)
    batch = dataclasses.replace(batch, launcher=dataclasses.replace(batch.launcher, multiprocessors=2))
    tokens, tail = len(batch.tokens), DeferredRmsNorm(2, 0.1, offset=1, scale=0.7)
    inputs = {"x": rand(tokens, 90, scale=0.3), "y": rand(tokens, *splits, 330), "residual": rand(tokens, 330)}
    inputs |= {"weight": rand(330), "x_squares": 0.1 + rand(tokens, 5, dtype=torch.float32).abs()}
    wide = {role: value.float() for role, value in inputs.items()}
    plugin, used = Epilogue(0, (330,), tail=tail), len(batch.sequences.tokens)
    for ours, theirs in zip(plugin.run(batch, inputs), plugin.reference(widened(batch), wide), strict=True):
        assert_close(ours[:used], theirs[:used], inputs["x"].dtype)


@pytest.mark.parametrize("shape", ["usual-mixed", "prefill"])
def test_a_block_sweeps_several_chunks_where_there_are_many(kernel_device, rand, shape):
    widths = (1100, 1100)
    batch, _ = make_batch(shape, adapter_table(kernel_device, 90, widths))
    batch = dataclasses.replace(batch, launcher=dataclasses.replace(batch.launcher, multiprocessors=1))
    x, y = rand(len(batch.tokens), 90, scale=0.3), rand(len(batch.tokens), sum(widths))
    for tail in (None, ActAndMul()):
        check(Epilogue(0, widths, tail=tail), batch, x=x, y=y)


def test_activation(kernel_device, rand):
    batch, _ = make_batch("mixed", adapter_table(kernel_device))
    check(ActAndMul(), batch, y=rand(len(batch.tokens), 2 * 171))


def test_an_epilogue_with_no_adapter_stage_follows_no_address_in_the_table(kernel_device, rand):
    batch, _ = make_batch("decode", adapter_table(kernel_device))
    batch.adapters.entries.fill_(4096)  # what lies past a table's end may be anything
    check(ActAndMul(), batch, y=rand(len(batch.tokens), 2 * 171))
    check(Bias(), batch, y=rand(len(batch.tokens), 171), bias=rand(171))


def test_embedding_reads_the_previous_steps_tokens(kernel_device, rand):
    batch, _ = make_batch("mixed", adapter_table(kernel_device))
    batch.prev_sampled_token_ids[:3] = torch.tensor([12, 3, 29])
    batch.tokens[:3] = torch.tensor([-3, -1, -2])
    check(Embedding(2, first_id=10), batch, weight=rand(20, 1100), rows=batch.tokens)


def test_greedy_picks_the_first_largest_logit_across_ranks(kernel_device, rand):
    batch, _ = make_batch("decode", adapter_table(kernel_device))
    logits = rand(5, 9001)
    logits[0, [17, 18, 8000]] = 30
    parts = {0: logits[:, :5000].contiguous(), 5000: logits[:, 5000:].contiguous()}
    for first_id, part in parts.items():
        check(PartialArgmax(first_id, 3), batch, logits=part)
    summaries = torch.stack([PartialArgmax(first, 3).run(batch, {"logits": part})[0] for first, part in parts.items()])
    for ids, logprobs in (
        how(batch, {"summaries": summaries}) for how in (ArgmaxReduce().run, ArgmaxReduce().reference)
    ):
        assert ids.tolist() == logits.float().cpu().argmax(1).tolist()
        torch.testing.assert_close(logprobs, logits.float().log_softmax(1).amax(1))

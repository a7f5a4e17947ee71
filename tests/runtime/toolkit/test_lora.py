"""Per-request adapters in each layout of a batch, against an unsharded float64 reference."""

import contextlib
import dataclasses
import itertools
import runpy
from pathlib import Path

import pytest
import torch

from tests.support.layers import (
    COUNTS,
    LENGTHS,
    TOKENS,
    TYPES,
    Adapter,
    assert_close,
    linear,
    matrix,
    mixed,
    params_for,
)
from tp_runtime.toolkit import ColumnLinear, Dora, Lora, LoraParams, LoraRuntimeParams, RowLinear

SHAPE = (37, 50)


def plain(shape):
    return [adapter and dataclasses.replace(adapter, magnitude=None) for adapter in mixed(shape)]


@pytest.mark.parametrize("split", [None, "column", "row"])
def test_lora_gives_a_difference_for_each_module(session, split):
    widths, x = [24, 7, 9], torch.randn(TOKENS, 50)
    layer, adapters = Lora(50, widths, split=split, max_lora_rank=20), [plain((width, 50)) for width in widths]
    adapters[1] = adapters[1][::-1]
    differences = session.run(layer, x, params_for(session, layer, *adapters))
    for difference, width, module in zip(differences, widths, adapters, strict=True):
        assert_close(difference, linear(x, torch.zeros(width, 50), None, module))


@pytest.mark.parametrize("split", [None, "column"])
def test_dora_scales_each_module_and_skips_null_pointers(session, split):
    widths, y = [24, 7], torch.randn(TOKENS, 31)
    layer = Dora(widths, split=split)
    scales = [[torch.rand(width) if (request + width) % 3 else None for request in range(5)] for width in widths]
    pointers = [
        [(0, 0, 0 if scale is None else session.load_dora(layer, scale, module=module)) for scale in own]
        for module, own in enumerate(scales)
    ]
    result = session.run(layer, y, LoraRuntimeParams([[4] * 5] * 2, pointers, TYPES, LENGTHS))
    factors = [
        torch.stack([torch.ones(width) if scale is None else scale for scale in own])
        for width, own in zip(widths, scales, strict=True)
    ]
    assert_close(result, y.double() * torch.cat(factors, 1).repeat_interleave(torch.tensor(COUNTS), 0))


def test_lora_and_dora_take_the_pointers_of_the_linear_layer_that_they_accompany(session):
    x, weight, adapters = torch.randn(TOKENS, 50), matrix(*SHAPE), mixed(SHAPE)
    base = ColumnLinear(weight, gather_output=False)
    lora, dora = Lora(50, [37], split="column", max_lora_rank=20), Dora([37], split="column")
    params = params_for(session, base, adapters)
    y = session.run(lambda x: dora(base(x) + lora(x, params)[0], params), x)
    assert_close(y, linear(x, weight, None, adapters))


@pytest.mark.parametrize(("length", "types"), [(6, [0] * 5), (1, TYPES)])
def test_padded_input(session, length, types):
    x, weight, adapters = torch.randn(5, length, 50), matrix(*SHAPE), mixed(SHAPE)
    layer = RowLinear(weight, max_lora_rank=20)
    y = session.run(layer, x, params_for(session, layer, adapters, types=types, lengths=None))
    assert_close(y, linear(x, weight, None, adapters, [length] * 5))


@pytest.mark.parametrize("encoder_lengths", [[3, 9, 0, 9, 30], [11, 9, 2, 9, 5], None])
def test_cross_attention_reads_the_encoders_lengths(session, encoder_lengths):
    """The second encoder has as many tokens as the decoder, and the third has none."""
    counts = [1 if kind else length for kind, length in zip(TYPES, encoder_lengths or LENGTHS, strict=True)]
    x, memory = torch.randn(TOKENS, 50), torch.randn(sum(counts) if encoder_lengths else 0, 50)
    weight, adapters = matrix(*SHAPE), mixed(SHAPE)
    layer = ColumnLinear(weight, max_lora_rank=20)
    params = params_for(session, layer, adapters, host_encoder_input_lengths=encoder_lengths)
    q, k, again = session.run(
        lambda x, memory: (layer(x, params), layer(memory, params, is_cross_attention=True), layer(x)), x, memory
    )
    assert_close(q, linear(x, weight, None, adapters))
    assert_close(again, linear(x, weight))
    if encoder_lengths:
        assert_close(k, linear(memory, weight, None, adapters, counts))
    else:
        assert k.shape == (0, 37)


@pytest.mark.parametrize("kind", [ColumnLinear, RowLinear])
def test_weight_index_picks_an_expert(session, kind):
    x, weights, a, b = torch.randn(TOKENS, 50), matrix(3, *SHAPE), matrix(3, 5, 50), matrix(3, 37, 5)
    experts = [kind(weight, max_lora_rank=5) for weight in weights]
    stacked = session.load_lora(experts[0], a, b)
    params = LoraRuntimeParams([[5, 0, 5, 5, 0]], [[stacked.pointers[:2]] * 5], TYPES, LENGTHS)
    results = session.run(
        lambda x: [layer(x, dataclasses.replace(params, weight_index=i)) for i, layer in enumerate(experts)], x
    )
    for result, weight, adapter in zip(results, weights, map(Adapter, a, b), strict=True):
        assert_close(result, linear(x, weight, None, [adapter, None, adapter, adapter, None]))


def test_lora_params_go_by_layer_and_module(session):
    x, weights = torch.randn(TOKENS, 50), [matrix(25, 50), matrix(25, 50)]
    layer, adapters = ColumnLinear(weights, max_lora_rank=20), [mixed((25, 50)) for _ in range(3)]
    first, second = params_for(session, layer, *adapters[:2]), params_for(session, layer, [None] * 5, adapters[2])
    by_layer = []
    for field in ("lora_ranks", "lora_weights_pointers"):
        (q, k), (_, later_k) = getattr(first, field), getattr(second, field)
        by_layer.append([{f"attn_q_{field}": q, f"attn_k_{field}": k}, {f"attn_k_{field}": later_k}, {}])

    def forward(x, params):
        for index in range(3):
            x = layer(x, params.get_runtime_params(index, "attn_q", "attn_k"))
        return x

    expected = x
    for modules in (adapters[:2], [None, adapters[2]], [None, None]):
        expected = torch.cat([linear(expected, w, None, own) for w, own in zip(weights, modules, strict=True)], 1)
    assert_close(session.run(forward, x, LoraParams(*by_layer, TYPES, LENGTHS)), expected)


def test_random_batches_reuse_one_layer(session):
    weight, pool = matrix(*SHAPE), mixed(SHAPE)
    layer = RowLinear(weight, max_lora_rank=20)
    loaded = params_for(session, layer, pool)
    for requests, longest in itertools.product((1, 9), (2, 130)):
        picks, types = torch.randint(5, (requests,)), torch.randint(2, (requests,))
        lengths = torch.randint(1, longest, (requests,))
        counts = torch.where(types == 0, lengths, 1).tolist()
        x, adapters = torch.randn(sum(counts), 50), [pool[pick] for pick in picks]
        params = LoraRuntimeParams(
            [loaded.lora_ranks[0][picks]], [loaded.lora_weights_pointers[0][picks]], types, lengths
        )
        assert_close(session.run(layer, x, params), linear(x, weight, None, adapters, counts))


def test_dora_leaves_a_pruned_row_at_zero(sessions):
    session, weight, b = sessions("cpu-2"), matrix(*SHAPE), torch.randn(37, 4)
    weight[5], b[5] = 0, 0
    layer = RowLinear(weight)
    dora = session.load_lora(layer, torch.randn(4, 50), b, magnitude=torch.ones(37))
    y = session.run(layer, torch.randn(1, 50), LoraRuntimeParams([[4]], [[dora.pointers]], [1]))
    assert y[0, 5] == 0 and y.isfinite().all()


def test_the_first_example_of_the_documentation(sessions):
    page = (Path(__file__).parents[3] / "docs/toolkit.md").read_text()
    code = page.split("```")[1].removeprefix("python").replace("Session(tensor_parallel_size=2)", "started")
    exec(code, names := {"started": contextlib.nullcontext(sessions("cpu-2"))})
    assert names["y"].shape == (6, 64) and names["y"].isfinite().all()


def test_the_example_is_short_and_agrees_with_its_own_reference(ray_session, capsys):
    example = Path(__file__).parents[3] / "examples/sharded_mlp.py"
    assert len(example.read_text().splitlines()) <= 60
    runpy.run_path(str(example), run_name="__main__")
    errors = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(errors) == 3 and max(errors) < 1e-4

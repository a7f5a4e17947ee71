import itertools

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopPLogitsWarper

from tests.support.kernels import adapter_table, make_batch
from tp_plugins.sampling import TopKTopPSample

SETTINGS = [(1.0, 0, 1.0), (0.7, 50, 1.0), (1.3, 0, 0.9), (0.8, 300, 0.5), (1.0, 1, 1.0), (1e-6, 0, 5e-324)]


def draw_both(device, logits, settings, **bitmasks):
    settings = [(*row, 0, 0)[:6] for row in settings]
    batch, _ = make_batch("one", adapter_table(device))
    inputs = {"logits": logits.repeat(len(settings), 1), "settings": torch.tensor(settings, dtype=torch.float64)}
    inputs |= bitmasks
    (ours,) = TopKTopPSample().run(batch, {role: tensor.to(device) for role, tensor in inputs.items()})
    return ours.tolist(), TopKTopPSample().reference(batch, inputs)[0].tolist()


@pytest.mark.parametrize("width", [301, 17000, pytest.param(128256, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rounded", [False, True], ids=["distinct", "tied"])
def test_the_kernel_draws_what_the_reference_does(kernel_device, width, rounded):
    torch.manual_seed(width)
    logits = 3 * torch.randn(1, width)
    logits = logits.bfloat16().float() if rounded else logits
    rows = itertools.product(SETTINGS, [0.11, 0.5, 0.83])
    ours, expected = draw_both(kernel_device, logits, [(t, k or width, p, noise) for (t, k, p), noise in rows])
    assert ours == expected
    assert len(set(ours)) > 5


@pytest.mark.parametrize("width", [301, pytest.param(128256, marks=pytest.mark.gpu)])
def test_a_bitmask_leaves_only_its_ids(kernel_device, width):
    torch.manual_seed(width)
    logits, allowed = 3 * torch.randn(1, width), torch.rand(3, -(-width // 32) * 32) < torch.tensor([[1], [0.3], [0]])
    allowed[2, [31, width - 1]] = True
    bitmasks = torch.from_numpy(np.packbits(allowed.numpy(), axis=1, bitorder="little").view(np.int32))
    rows = [(t, k or width, p, 0.37, 0, mask) for t, k, p in SETTINGS[:5] for mask in range(3)]
    ours, expected = draw_both(kernel_device, logits, rows, bitmasks=bitmasks)
    assert ours == expected
    assert all(allowed[row[5], token] for row, token in zip(rows, ours, strict=True))
    assert ours[-3:] == logits.masked_fill(~allowed[:, :width], -torch.inf).argmax(1).tolist()


@pytest.mark.parametrize(("top_p", "min_p"), [(1, 0.05), (0.6, 0.01), (0.99, 0.3), (1, 1)])
def test_min_p_keeps_what_transformers_keeps(kernel_device, top_p, min_p):
    torch.manual_seed(2)
    logits, noises = 2 * torch.randn(1, 301), [0.013, 0.29, 0.58, 0.997]
    kept = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, logits / 0.8)).double().softmax(1)[0]
    ours, expected = draw_both(kernel_device, logits, [(0.8, 301, top_p, noise, min_p) for noise in noises])
    assert ours == expected == torch.searchsorted(kept.cumsum(0), torch.tensor(noises)).tolist()


def test_equal_logits_are_cut_by_id_across_blocks(kernel_device):
    logits = torch.tensor([[0.0, -0.0] * 8500])
    rows = [(1, 9000, 1, 0.99999), (1, 17000, 0.75, 0.99999), (1, 12000, 0.5, 0.99999), (1, 17000, 1, 0)]
    ours, expected = draw_both(kernel_device, logits, rows)
    assert ours == expected == [8999, 12749, 5999, 0]


def test_noise_at_the_very_end_draws_a_token_that_was_kept(kernel_device):
    torch.manual_seed(0)
    logits = torch.randn(1, 9000)
    ours, _ = draw_both(kernel_device, logits, [(1, 5, 1, 1 - 2**-48), (1, 5, 1, 0)])
    kept = logits[0].topk(5).indices
    assert ours == [kept.max(), kept.min()]


@pytest.mark.parametrize("shape", ["flat", "crowded", "banned", "tiny"])
def test_cuts_below_what_the_lanes_hold(kernel_device, shape):
    """In `crowded`, the likeliest ids share a few lanes. In `tiny`, the logits around the cut are denormal or zero."""
    torch.manual_seed(1)
    logits = torch.randn(1, 20001)
    if shape == "crowded":
        logits[0, ::4096] += 9
    elif shape == "banned":
        logits[0, torch.rand(20001) < 0.6] = -torch.inf
    elif shape == "tiny":
        logits = logits.round() * 1e-45
    settings = [(1, 7, 1), (1, 15000, 1), (1, 20001, 0.95), (0.5, 3000, 0.7), (1000, 20001, 0.6)]
    noises = [0.3137171, 0.9291313]  # not round, or among equal weights they would fall exactly between two ids
    ours, expected = draw_both(kernel_device, logits, [(*row, noise) for row in settings for noise in noises])
    assert ours == expected


@pytest.mark.filterwarnings("ignore:invalid value")
def test_logits_that_are_not_finite_still_give_an_id(kernel_device):
    for value in (torch.nan, torch.inf, -torch.inf):
        for count in (1, 5000):
            logits = torch.randn(1, 5000)
            logits[0, :count] = value
            ours, _ = draw_both(kernel_device, logits, [(1, 5000, 1, 0.5), (1, 40, 0.9, 0.5)])
            assert all(0 <= token < 5000 for token in ours)

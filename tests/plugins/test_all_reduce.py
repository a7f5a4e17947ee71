import pytest
import torch

from tests.support.kernels import adapter_table, assert_close, make_batch, model_dtype, randn, widened
from tests.support.peers import in_turn, local_group
from tp_plugins.adapter_table import ModuleWeights
from tp_plugins.launcher import Launcher
from tp_plugins.norm import RmsNorm
from tp_plugins.quantize import Quantize

WIDTH = 171


def all_reduce(group, terms):
    launcher = Launcher.for_device(terms.device)
    return in_turn(group, lambda peers: peers.all_reduce(launcher, terms[peers.rank].clone()))


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_rank_gets_the_same_sum_as_sizes_and_types_change(kernel_device, ranks):
    group = local_group(ranks, 3, 2 * WIDTH, kernel_device)
    for tokens, width, dtype in ((3, WIDTH, None), (1, 2, torch.float32), (2, WIDTH, None), (3, 64, None)):
        terms = randn(ranks, tokens, width, device=kernel_device, dtype=dtype)
        first, *others = all_reduce(group, terms)
        assert_close(first, terms.double().sum(0), terms.dtype)
        assert all(torch.equal(first, other) for other in others)


def test_terms_are_added_in_the_order_of_the_ranks(kernel_device):
    terms = torch.tensor([[[1e8, 1]], [[-1e8, 1e8]], [[1, -1e8]]], device=kernel_device)
    assert [found.tolist() for found in all_reduce(local_group(3, 1, 8, kernel_device), terms)] == [[[1, 0]]] * 3


def test_a_rank_that_runs_ahead_leaves_the_terms_that_its_peer_still_reads(kernel_device):
    group, terms = local_group(2, 1, 2 * WIDTH, kernel_device), randn(2, 1, WIDTH, device=kernel_device)
    all_reduce(group, terms)
    before = group[1].own.clone()
    group[0].all_reduce(Launcher.for_device(kernel_device), terms[0] + 1)
    slots = slice(-2 * 2 * group[1].layout.slot_bytes // 8, None)
    written, used = (group[1].own != before)[slots], (before != 0)[slots]
    assert written.any() and not (written & used).any()


@pytest.mark.parametrize(
    ("norm", "roles"),
    [
        (RmsNorm(1, 1e-5), ("weight", "residual")),
        (RmsNorm(1, 1e-5, offset=1.0, scale=0.5), ("weight", "residual", "bias", "post_weight")),
        (RmsNorm(1, 1e-5, quantize=Quantize("int8")), ("weight",)),
    ],
    ids=["residual", "post-norm", "quantised"],
)
def test_with_the_norm_it_equals_the_two_kernels(kernel_device, norm, roles):
    table = adapter_table(kernel_device)
    table.assign(1, {1: ModuleWeights(weight=randn(WIDTH, device=kernel_device))})
    batch, _ = make_batch("usual-few", table)
    group, terms = local_group(3, 3, 2 * WIDTH, kernel_device), randn(3, 3, WIDTH, device=kernel_device)
    inputs = {role: randn(*[3] * (role == "residual"), WIDTH, device=kernel_device) for role in roles}
    found = in_turn(group, lambda peers: peers.all_reduce_norm(batch, norm, inputs | {"x": terms[peers.rank]}))
    separate = norm.run(batch, inputs | {"x": all_reduce(group, terms)[0]})
    for outputs in found:
        assert all(torch.equal(ours, theirs) for ours, theirs in zip(outputs, separate, strict=True))
    wide = {role: x.float() for role, x in inputs.items()} | {"x": terms.float().sum(0)}
    for ours, theirs in zip(found[0][:2], norm.reference(widened(batch), wide), strict=False):
        assert_close(ours, theirs, model_dtype(kernel_device))


def test_a_wait_for_a_missing_rank_ends_and_marks_every_rank_for_good(kernel_device):
    first, second, third = local_group(3, 2, 2 * WIDTH, kernel_device)
    x, launcher = randn(2, WIDTH, device=kernel_device), Launcher.for_device(kernel_device)
    first.failure.fill_(1)
    first.all_reduce(launcher, x.clone())
    first.failure.zero_()
    second.set_timeout(0.01)
    second.all_reduce(launcher, x.clone())
    assert [int(peers.failure) for peers in (first, second, third)] == [1 + third.rank] * 3
    first.set_timeout(20)
    first.all_reduce(launcher, x)  # it would time out on rank 1, if it waited at all
    assert int(first.failure) == 1 + third.rank


def test_only_rows_that_have_a_slot_fit():
    peers, _ = local_group(2, 4, 256, torch.device("cpu"))
    shapes = {(4, 64): True, (5, 64): False, (1, 65): False}
    assert {shape: peers.fits(torch.empty(shape)) for shape in shapes} == shapes

"""`all_reduce="peer"` on a rank, short of CUDA IPC. The buffers are those of a group of one, so no kernel waits."""

from unittest import mock

import pytest
import torch

from tests.support.peers import local_group
from tp_plugins.adapter_table import AdapterTable
from tp_plugins.all_reduce import PeerBuffers
from tp_plugins.batch import Sequences
from tp_plugins.errors import ConfigError
from tp_plugins.metadata import Limits, MetadataBuilder
from tp_plugins.norm import RmsNorm
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import describe_shards
from tp_runtime.options import Options
from tp_workers import backends
from tp_workers.backends import invariant
from tp_workers.backends.peer import PeerAllReduce, over_peer_memory
from tp_workers.distributed import Communicator
from tp_workers.distributed.peer import Member, check_sums, choose_layout
from tp_workers.ir.fusion import fuse
from tp_workers.ir.graph import AllReduce, Graph, Node
from tp_workers.weights.loaders import Context
from tp_workers.weights.sources import Files

CPU, GROUP, WIDTH = torch.device("cpu"), (0, 1), 24
SUM_AND_NORM = Graph(
    ("x",),
    (
        Node(AllReduce(GROUP), {"x": "x"}, ("sum",)),
        Node(RmsNorm(0, 1e-5), {"x": "sum", "weight": "weight"}, ("normed", "h")),
    ),
    ("normed", "h"),
)


class Doubling(Communicator):
    """Its sums can be told from the buffers'."""

    def all_reduce(self, tensor):
        return tensor.mul_(2)


def context_on(device):
    return Context(device, Files(), {GROUP: Doubling()}, local_group(1, 2, 4 * WIDTH, device)[0])


def run(device, tokens, build=lambda *arguments: backends.build("cuda", *arguments), **observer):
    """The term, and the sum that the norm got."""
    builder = MetadataBuilder(Limits(tokens, 1), AdapterTable(1, 1, 16, device))
    batch, x = builder.build(Sequences([0] * tokens, [tokens], [0], [0], [[]])), torch.randn(tokens, WIDTH).to(device)
    program = build(SUM_AND_NORM, {"weight": torch.ones(WIDTH, device=device)}, context_on(device))
    normed, h = program(batch, x.clone(), **observer)
    torch.testing.assert_close(normed, torch.nn.functional.rms_norm(h, (WIDTH,), eps=1e-5))
    return x, h


@pytest.mark.parametrize(("family", "alone"), [("llama", 0), ("qwen3_moe", 0), ("olmo3", 2)])
def test_every_sum_of_hidden_states_joins_its_norm(zoo, family, alone):
    shard, _ = describe_shards(Checkpoint.open(zoo.model(family)), Options(tensor_parallel_size=2), "cuda")
    nodes = over_peer_memory(fuse(shard.graphs["body"]), context_on(CPU), fuse_norms=True).nodes
    fused = [node.op.norm is not None for node in nodes if isinstance(node.op, PeerAllReduce)]
    assert (fused.count(True), fused.count(False)) == (5, alone)
    assert not any(isinstance(node.op, AllReduce | RmsNorm) for node in nodes)


def test_a_sum_that_has_another_reader_is_not_fused():
    graph = Graph(("x",), SUM_AND_NORM.nodes, ("normed", "sum"))
    first, second = over_peer_memory(graph, context_on(CPU), fuse_norms=True).nodes
    assert first.op.norm is None and second == graph.nodes[1]


@pytest.mark.parametrize(("tokens", "factor"), [(2, 1), (3, 2)], ids=["peer", "nccl"])
def test_a_step_that_does_not_fit_goes_through_nccl(kernel_device, tokens, factor):
    x, summed = run(kernel_device, tokens)
    assert torch.equal(summed, factor * x)


def test_batch_invariance_keeps_the_norms_own_kernel(kernel_device):
    with mock.patch.object(PeerBuffers, "all_reduce_norm", side_effect=AssertionError):
        x, summed = run(kernel_device, 2, lambda *arguments: invariant.build(*arguments, split_k=True))
    assert torch.equal(summed, x)


def test_the_kernel_check_sees_nccls_sum_and_the_fused_kernels_result(kernel_device):
    def observe(apply, plugin, batch, inputs):
        seen.append(inputs["x"])
        return apply(plugin, batch, inputs)

    seen = []
    x, summed = run(kernel_device, 2, observer=observe)
    assert torch.equal(summed, x) and torch.equal(torch.cat(seen), 2 * x)


def test_the_check_at_start_refuses_sums_that_differ(kernel_device):
    buffers, nccl = context_on(kernel_device).peer_buffers, Communicator()
    check_sums(buffers, nccl, WIDTH, torch.float32)
    nccl.all_gather = lambda tensor: torch.stack([tensor, tensor])
    with pytest.raises(ConfigError, match="216 of 216 sums differ from those through NCCL"):
        check_sums(buffers, nccl, WIDTH, torch.float32)


def test_the_check_at_start_refuses_writes_that_never_arrive(kernel_device):
    buffers, _ = local_group(2, 1, 4 * WIDTH, kernel_device)
    with (
        mock.patch("tp_workers.distributed.peer._CHECK_TIMEOUT", 0.01),
        pytest.raises(ConfigError, match="the writes of rank 1 did not arrive"),
    ):
        check_sums(buffers, Communicator(), WIDTH, torch.float32)


@pytest.mark.parametrize(
    ("ranks", "width", "multiprocessors", "rows"),
    [(2, 4096, 132, 128), (8, 4096, 132, 73), (8, 8192, 132, 36), (2, 4096, 58, 58)],
)
def test_more_ranks_wider_rows_and_smaller_cards_leave_more_to_nccl(ranks, width, multiprocessors, rows):
    members = [Member("here", "", 132)] * (ranks - 1) + [Member("here", "", multiprocessors)]
    assert choose_layout(members, 2 * width).rows == rows


def test_ranks_on_several_nodes_are_refused():
    with pytest.raises(ConfigError, match=r"all_reduce='peer' needs all ranks on one node.*rank 2"):
        choose_layout([Member(machine, "", 132) for machine in "aab"], 8192)

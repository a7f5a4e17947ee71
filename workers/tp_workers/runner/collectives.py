"""A rank's part of `tp-runtime bench --collectives`. It runs the same programs as a model does, in CUDA graphs."""

from __future__ import annotations

import dataclasses
import statistics

import torch
from torch import Tensor

from tp_plugins.adapter_table import USUAL_RANK, AdapterTable
from tp_plugins.batch import ForwardBatch, Sequences
from tp_plugins.metadata import Limits, MetadataBuilder
from tp_plugins.norm import RmsNorm
from tp_plugins.tensors import dtype_of
from tp_workers import backends
from tp_workers.distributed.peer import PeerGroup
from tp_workers.ir.graph import AllReduce, Graph, Node
from tp_workers.protocol.collective_messages import CollectivesCompared, CompareCollectives, SizeCompared
from tp_workers.weights.loaders import Context

# All-reduces in a graph, and replays of it. Ranks that share a GPU take turns on it, for milliseconds each.
_ROUNDS, _SHARED_ROUNDS = (64, 50), (3, 2)


class _Replayed:
    """An all-reduce and a norm for each of the terms [count, tokens, width], as one CUDA graph."""

    def __init__(self, context: Context, batch: ForwardBatch, stored: dict[str, Tensor], terms: Tensor) -> None:
        (group,) = context.communicators
        names, nodes = tuple(map(str, range(len(terms)))), []
        for name in names:
            inputs = {"x": f"{name}.sum", "residual": "residual", "weight": "weight"}
            nodes.append(Node(AllReduce(group), {"x": name}, (inputs["x"],)))
            nodes.append(Node(RmsNorm(0, 1e-5), inputs, (f"{name}.normed", f"{name}.residual")))
        outputs = tuple(value for node in nodes[1::2] for value in node.outputs)
        program = backends.build("cuda", Graph(names, tuple(nodes), outputs), stored, context)
        self._inputs = terms.clone()
        program(batch, *self._inputs)  # a library may not load a kernel in a capture
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(capture_error_mode="thread_local")
        self._outputs = program(batch, *self._inputs)
        self._graph.capture_end()

    def results(self, terms: Tensor) -> Tensor:
        self._inputs.copy_(terms)
        self._graph.replay()
        return torch.stack(self._outputs)

    def microseconds(self, terms: Tensor, replays: int) -> float:
        """The median for one all-reduce and its norm. Replays are queued back to back, so the ranks stay in step."""
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(replays)]
        for start, end in events:
            self._inputs.copy_(terms)  # NCCL sums in place
            start.record()
            self._graph.replay()
            end.record()
        torch.cuda.synchronize()
        return 1000 * statistics.median(start.elapsed_time(end) for start, end in events) / len(terms)


def compare_collectives(command: CompareCollectives, context: Context, peers: PeerGroup) -> CollectivesCompared:
    """`context` has one communicator, NCCL's."""
    most = peers.buffers.layout.rows
    sizes = [_compare(command, context, peers, tokens) for tokens in command.tokens if tokens <= most]
    return CollectivesCompared(sizes, most, peers.shares_gpus)


def _compare(command: CompareCollectives, context: Context, peers: PeerGroup, tokens: int) -> SizeCompared:
    device, (nccl,) = context.device, context.communicators.values()
    count, replays = _SHARED_ROUNDS if peers.shares_gpus else _ROUNDS
    common, own = (torch.Generator(device).manual_seed(seed) for seed in (0, 1 + peers.buffers.rank))

    def randn(generator: torch.Generator, *shape: int) -> Tensor:
        return torch.randn(*shape, command.hidden_size, generator=generator, device=device).to(dtype_of(command.dtype))

    builder = MetadataBuilder(Limits(tokens, 1), AdapterTable(1, 1, USUAL_RANK, device))
    batch = builder.build(Sequences([0] * tokens, [tokens], [0], [0], [[]]))
    stored, terms = {"residual": randn(common, tokens), "weight": randn(common)}, randn(own, count, tokens)
    kinds = context, dataclasses.replace(context, peer_buffers=peers.buffers)
    theirs, ours = (_Replayed(kind, batch, stored, terms) for kind in kinds)
    times = theirs.microseconds(terms, replays), ours.microseconds(terms, replays)
    terms = randn(own, count, tokens)  # new ones, so that what an earlier replay left in a slot would show
    expected, found = theirs.results(terms).float(), ours.results(terms)
    error = ((found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    everyones = nccl.all_gather(found)
    peers.verifier()()
    return SizeCompared(tokens, *times, error.item(), bool((everyones == found).all()))

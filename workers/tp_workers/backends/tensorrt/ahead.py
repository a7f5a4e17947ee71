"""Builds a rank's plans from its shard's description, with no weights."""

from __future__ import annotations

from tp_plugins.tensors import name_of
from tp_workers.backends.tensorrt.cutting import cut
from tp_workers.backends.tensorrt.execution import counts_by_profile
from tp_workers.backends.tensorrt.library import PLUGIN_LAYERS
from tp_workers.backends.tensorrt.lowering import Profile, Segment
from tp_workers.backends.tensorrt.ports import TOKENS, Port, infer_ports
from tp_workers.ir.fusion import fuse
from tp_workers.protocol.messages import MAX_LOGITS_ROWS, LoadModel


def needed_plans(config: LoadModel) -> dict[str, tuple[Segment, Profile]]:
    """By key, every plan that the rank will ask for."""
    shard = config.shard
    given = {
        f"{name}:{role}": Port.fixed(spec)
        for name, loader in shard.weights.items()
        for role, spec in loader.specs().items()
    }
    given |= {value: Port((1, *spec.shape), name_of(spec.dtype)) for value, spec in shard.cache_tensors().items()}
    body, tokens = shard.graphs["body"], Port((TOKENS,), "int32")
    hidden = infer_ports(body, given | {body.inputs[0]: tokens})[body.outputs[0]]
    needed: dict[str, tuple[Segment, Profile]] = {}
    for name, graph in shard.graphs.items():
        port, most = (tokens, config.limits.tokens) if name == "body" else (hidden, MAX_LOGITS_ROWS)
        for node in cut(fuse(graph), given | {graph.inputs[0]: port}, PLUGIN_LAYERS).nodes:
            if isinstance(node.op, Segment):
                needed |= {node.op.key(profile): (node.op, profile) for profile in counts_by_profile(node.op, most)}
    return needed

"""What `batch_invariant=True` refuses, before the ranks start."""

from __future__ import annotations

from tp_plugins.activation import ActAndMul, Gate
from tp_plugins.add import Add
from tp_plugins.attention import PagedAttention
from tp_plugins.bias import Bias
from tp_plugins.columns import Columns, Zeros
from tp_plugins.dora import Dora
from tp_plugins.embedding import Embedding
from tp_plugins.errors import ConfigError
from tp_plugins.gated_delta import GatedDeltaNet
from tp_plugins.gemm import Gemm
from tp_plugins.lora import Lora
from tp_plugins.moe import FusedMoe
from tp_plugins.norm import MeanSquares, RmsNorm
from tp_plugins.rope import Rope
from tp_plugins.soft_cap import SoftCap
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.options import Options
from tp_workers.ir.graph import AllGather, AllReduce, Shard

# These treat each token by itself, or have a variant in `tp_plugins.invariant`. A new operator is refused until listed.
_INVARIANT = frozenset({
    ActAndMul, Add, AllGather, AllReduce, Bias, Columns, Dora, Embedding, Gate, Gemm, Lora, MeanSquares, PagedAttention,
    RmsNorm, Rope, SoftCap, Zeros,
})  # fmt: skip
_NAMES: dict[type, str] = {FusedMoe: "a mixture of experts", GatedDeltaNet: "recurrent layers (Gated DeltaNet)"}


def check_invariance(checkpoint: Checkpoint, options: Options, shard: Shard) -> None:
    others = {type(node.op) for graph in shard.graphs.values() for node in graph.nodes} - _INVARIANT
    causes = [name for kind, name in _NAMES.items() if kind in others]
    if scheme := checkpoint.format.quantization if checkpoint.format else options.quantization:
        causes.append(f"quantised weights ({scheme})")
    causes = causes or sorted(f"the operator {kind.__name__}" for kind in others)
    if options.kv_cache_dtype == "fp8":
        causes.append("kv_cache_dtype='fp8'")
    if options.engine == "tensorrt":
        causes.append("engine='tensorrt'")
    if causes:
        raise ConfigError(f"batch_invariant=True cannot be combined with {' or '.join(causes)}")

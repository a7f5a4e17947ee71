"""What the engine core and the ranks say to each other. Each rank runs its commands in order."""

from __future__ import annotations

import msgspec

from tp_plugins.batch import Sequences
from tp_plugins.metadata import Limits
from tp_workers.ir.graph import Shard
from tp_workers.protocol import Message
from tp_workers.protocol.adapter_messages import AdapterCommand, AdapterReply
from tp_workers.protocol.collective_messages import CollectivesCompared, CompareCollectives
from tp_workers.protocol.draft_lookup import DraftLookup
from tp_workers.protocol.sampling_messages import ModelRunnerOutput, Sample
from tp_workers.protocol.toolkit_messages import Done, ToolkitCommand
from tp_workers.weights.sources import Range

MAX_LOGITS_ROWS = 256  # that the LM head takes at a time, which bounds the memory of the logits


class StoreEntry(Message, frozen=True):
    """Sent by one rank while the ranks connect, and passed on to all: the NCCL id, or Gloo's addresses."""

    key: str
    value: bytes


class Toolchain(msgspec.Struct, frozen=True):
    """What a TensorRT plan was built with."""

    library: str
    card: str
    lowering: str  # a digest of the code that defines plans

    def differences(self, here: Toolchain) -> str:
        labels = {"library": "the library", "card": "the card", "lowering": "tp-runtime's lowering"}
        pairs = {label: (getattr(self, field), getattr(here, field)) for field, label in labels.items()}
        return "; ".join(f"{label} was {then} and is now {now}" for label, (then, now) in pairs.items() if then != now)


class Prebuilt(msgspec.Struct, frozen=True):
    """One rank's part of an engine folder."""

    folder: str
    toolchain: Toolchain
    plans: dict[str, bytes]  # by key


class LoadModel(Message, frozen=True):
    """Connect, load the weights and measure the room that is left. The reply is `ModelLoaded`."""

    shard: Shard
    engine: str
    limits: Limits
    vocabulary: tuple[Range, ...]  # each rank's ids
    max_loras: int
    max_lora_rank: int
    memory_share: float  # of the device, for everything that this rank holds
    peer_timeout: float | None = None  # with `all_reduce="peer"`, the seconds for which a kernel waits for a rank
    prebuilt: Prebuilt | None = None
    processed_logprobs: bool = False
    batch_invariant: bool = False


class InitializeCache(Message, frozen=True):
    """Allocate the pool of blocks, and capture the graphs. The reply is `CacheInitialized`."""

    num_blocks: int
    num_kv_blocks: int  # the first, which the KV cache may use


class CopyBlocks(Message, frozen=True):
    """Copy blocks of the KV cache: out of an adapter's way, or for a request with the same prompt."""

    moves: dict[int, int]


class Forward(Message, frozen=True):
    """Run the model on a batch.

    Its `Sample` must come next: another batch would overwrite the hidden states, and an adapter command could change
    the LM head.
    """

    sequences: Sequences
    logits_indices: list[int]  # the batch's rows that need logits; those that sample come before those that score
    # Their tokens are placed after `Limits.sequences` sampled ones, where the placeholders in `sequences` name them.
    lookups: list[DraftLookup] = []


class Sleep(Message, frozen=True):
    """Give back the device's memory. No adapter is on it, and the KV cache is lost. The reply is `MemoryReport`."""


class WakeUp(Message, frozen=True):
    """The reply is `MemoryReport`. A rank that finds no room stays asleep."""


class Stop(Message, frozen=True):
    pass


class Handshake(Message, frozen=True):
    node: str
    pid: int
    device: str


class Progress(Message, frozen=True):
    loaded: int  # bytes of weights, since the last such message


class LogMessage(Message, frozen=True):
    """Something for the driver to log."""

    text: str


class ModelLoaded(Message, frozen=True):
    num_blocks: int  # that fit
    block_bytes: int


class Memory(msgspec.Struct, frozen=True):
    """Bytes that a rank holds on its device."""

    weights: int
    kv_cache: int
    total: int


class CacheInitialized(Message, frozen=True):
    memory: Memory


class MemoryReport(Message, frozen=True):
    memory: Memory
    shortage: str = ""  # why it could not wake up


class Failed(Message, frozen=True):
    """The rank has stopped."""

    kind: str  # the name of a class in `tp_plugins.errors`
    text: str


Command = (
    StoreEntry
    | LoadModel
    | InitializeCache
    | CopyBlocks
    | Forward
    | Sample
    | Sleep
    | WakeUp
    | Stop
    | AdapterCommand
    | ToolkitCommand
    | CompareCollectives
)
Reply = (
    StoreEntry
    | Handshake
    | Progress
    | LogMessage
    | ModelLoaded
    | CacheInitialized
    | MemoryReport
    | ModelRunnerOutput
    | Failed
    | AdapterReply
    | Done
    | CollectivesCompared
)

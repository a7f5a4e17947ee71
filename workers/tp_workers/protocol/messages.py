"""What the coordinator and the ranks say to each other. Each rank obeys its commands in order."""

from __future__ import annotations

import msgspec

from tp_plugins.batch import Sequences
from tp_plugins.metadata import Limits
from tp_workers.ir.graph import Shard
from tp_workers.protocol import Message
from tp_workers.protocol.adapter_messages import AdapterCommand, AdapterReply
from tp_workers.protocol.toolkit_messages import Done, ToolkitCommand
from tp_workers.weights.sources import Range

ROWS = 256  # that the LM head takes at a time, which bounds the memory of the logits


class Note(Message, frozen=True):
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


class Build(Message, frozen=True):
    """Connect, load the weights and measure the room that is left. The reply is `Built`."""

    shard: Shard
    engine: str
    limits: Limits
    vocabulary: tuple[Range, ...]  # each rank's ids
    slots: int
    max_lora_rank: int
    adapter_bytes: int  # to keep free for adapters
    memory_share: float  # of the device, for everything that this rank holds
    prebuilt: Prebuilt | None = None


class Allocate(Message, frozen=True):
    """Make the KV cache and capture the graphs. The reply is `Ready`."""

    blocks: int


class Penalties(msgspec.Struct, frozen=True):
    tokens: list[int]  # the whole sequence; the last may be negative, as in `Sequences`
    prompt_length: int
    presence: float
    frequency: float
    repetition: float


class Choice(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to choose one row's token, where that is not simply the likeliest."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    noise: float = 0.0  # uniform in [0, 1)
    forced: int = -1  # a token of the prompt, to be scored
    alternatives: int = 0
    bias: dict[int, float] = {}
    penalties: Penalties | None = None


class Step(Message, frozen=True):
    """Run a batch and choose a token after some of its rows. Rank 0 replies with `Sampled`."""

    sequences: Sequences
    rows: list[int]  # those that generate come before those that score
    choices: dict[int, Choice] = {}  # by index in `rows`


class Stop(Message, frozen=True):
    pass


class Hello(Message, frozen=True):
    node: str
    pid: int
    device: str


class Progress(Message, frozen=True):
    loaded: int  # bytes of weights, since the last such message


class Notice(Message, frozen=True):
    """Something for the driver to log."""

    text: str


class Built(Message, frozen=True):
    blocks: int  # that fit


class Memory(msgspec.Struct, frozen=True):
    """Bytes that a rank holds on its device."""

    weights: int
    kv_cache: int
    total: int


class Ready(Message, frozen=True):
    memory: Memory


class Sampled(Message, frozen=True):
    """A token for each of the step's `rows`. Log-probabilities are the model's own, before temperature or bias."""

    tokens: list[int]
    logprobs: list[float]
    alternatives: dict[int, dict[int, float]] = {}


class Failed(Message, frozen=True):
    """The rank has stopped."""

    kind: str  # the name of a class in `tp_plugins.errors`
    text: str


Command = Note | Build | Allocate | Step | Stop | AdapterCommand | ToolkitCommand
Reply = Note | Hello | Progress | Notice | Built | Ready | Sampled | Failed | AdapterReply | Done

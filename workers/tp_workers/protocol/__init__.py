"""The messages between the driver and the ranks, and the channel that carries them."""

import msgspec


class Message(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    """Its class name is its tag, so names are unique across the message modules."""

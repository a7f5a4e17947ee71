"""The base of everything that crosses a rank's link."""

import msgspec


class Message(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    """Its class name is its tag, so names are unique across the message modules."""

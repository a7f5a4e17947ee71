"""The options of an `LLM` that one of Ray's libraries starts, checked before any actor does."""

from __future__ import annotations

from typing import Any

from tp_plugins.errors import ConfigError
from tp_runtime.options import Options


def parse_options(given: dict[str, Any], library: str) -> Options:
    options = Options.parse(given)
    if options.launcher != "ray":
        raise ConfigError(f"{library} needs launcher='ray', not {options.launcher!r}")
    if options.placement_group_bundle_indices is not None:
        raise ConfigError(f"placement_group_bundle_indices is for an LLM in an actor of your own, not for {library}")
    return options
